"""The workloads that every system is given."""

import random
from typing import NamedTuple

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class Shape(NamedTuple):
    prompts: int
    prompt_tokens: int
    new_tokens: int
    samples: int = 8


SHAPES = {"code": Shape(4, 512, 128), "reasoning": Shape(2, 96, 512), "quickstart": Shape(8, 50, 45)}


def prompt_rows(shape: Shape, steps: int) -> list[dict[str, str]]:
    """Random words of one token each, so that lengths are exact and prompts share nothing."""
    from transformers import AutoTokenizer

    tokenizer, generator = AutoTokenizer.from_pretrained(MODEL), random.Random(0)
    words = [word for index in range(1000, 5000) if (word := tokenizer.decode(index))[:1] == " "]
    words = [word for word in words if word[1:].isalpha() and len(tokenizer.encode(word)) == 1]
    texts = ["".join(generator.choices(words, k=shape.prompt_tokens)) for _ in range(shape.prompts * steps)]
    assert all(len(tokenizer.encode(text)) == shape.prompt_tokens for text in texts)
    return [{"prompt": text} for text in texts]


def noise(completion_ids: list[list[int]], **unused: object) -> list[float]:
    """It varies in every group, so no rollout is skipped."""
    return [random.Random(str(ids)).random() for ids in completion_ids]
