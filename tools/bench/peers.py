"""TRL's GRPO trainer, and a plain transformers pass, on a CPU. Each runs in a process of its own.

Both get megarl's allocator settings, and TRL its vLLM stand-ins.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from megarl.platform.device import claim_device
from megarl.platform.kernels import cpu_lacks_bf16
from megarl.platform.vllm_options import prepare_vllm
from tools.bench.shapes import MODEL, SHAPES, Shape, noise, prompt_rows

MICRO_BATCH_TOKENS = 2560  # at most, of whole sequences
type Times = list[dict[str, float]]


def sequences_at_a_time(shape: Shape) -> int:
    fitting = MICRO_BATCH_TOKENS // (shape.prompt_tokens + shape.new_tokens)
    return 2 ** (fitting.bit_length() - 1)


def weights_dtype(dtype: str) -> str:
    return "float32" if dtype == "autocast" else dtype


def trl(shape: Shape, dtype: str, steps: int, folder: Path) -> Times:
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(VLLM_NO_USAGE_STATS="1", HF_HUB_DISABLE_TELEMETRY="1")
    os.environ["HUMMING_DISABLE_PARALLEL_BUILD"] = "1"
    rollouts, length = shape.prompts * shape.samples, shape.prompt_tokens + shape.new_tokens
    from transformers import AutoConfig, TrainerCallback

    model = AutoConfig.from_pretrained(MODEL)
    cached_bytes = 4 * model.num_hidden_layers * model.num_key_value_heads * model.head_dim
    for_cpu = prepare_vllm(torch.device("cpu"), 0, rollouts, length, cached_bytes)
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer
    from trl.generation import vllm_generation
    from vllm import LLM

    vllm_generation.LLM = lambda **options: LLM(**options | for_cpu)
    times: Times = []

    class Clock(TrainerCallback):
        def on_step_begin(self, *unused: Any, **also_unused: Any) -> None:
            times.append({"step": -time.perf_counter()})

        def on_step_end(self, *unused: Any, **also_unused: Any) -> None:
            times[-1]["step"] += time.perf_counter()

    def timed(generate: Callable[..., Any]) -> Callable[..., Any]:
        def timed_generate(*arguments: Any, **options: Any) -> Any:
            start, result = time.perf_counter(), generate(*arguments, **options)
            times[-1]["generate"] = time.perf_counter() - start
            return result

        return timed_generate

    settings = GRPOConfig(
        str(folder),
        max_steps=steps,
        num_generations=shape.samples,
        per_device_train_batch_size=(at_a_time := sequences_at_a_time(shape)),
        gradient_accumulation_steps=rollouts // at_a_time,
        max_completion_length=shape.new_tokens,
        generation_kwargs={"ignore_eos": True},
        model_init_kwargs={"dtype": weights_dtype(dtype)},
        bf16=dtype != "float32",
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        use_vllm=True,
        vllm_max_model_length=length,
        use_cpu=True,
        save_strategy="no",
        report_to="none",
    )
    rows = Dataset.from_list(prompt_rows(shape, steps))
    trainer = GRPOTrainer(MODEL, noise, settings, rows, callbacks=[Clock()])
    trainer.vllm_generation.generate = timed(trainer.vllm_generation.generate)
    trainer.train()
    return times


def plain(shape: Shape, dtype: str, steps: int, folder: Path) -> Times:
    """Forward and backward passes alone, with logits only where a new token is predicted."""
    from transformers import AutoModelForCausalLM

    model, times = AutoModelForCausalLM.from_pretrained(MODEL, dtype=weights_dtype(dtype)), []
    length = shape.prompt_tokens + shape.new_tokens
    sequences = torch.randint(model.config.vocab_size, (shape.prompts * shape.samples, length))
    for _ in range(steps):
        start = time.perf_counter()
        for ids in sequences.split(sequences_at_a_time(shape)):
            with torch.autocast("cpu", enabled=dtype == "autocast"):
                logits = model(ids[:, :-1], logits_to_keep=shape.new_tokens, use_cache=False).logits
            targets = ids[:, shape.prompt_tokens :].flatten()
            torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets).backward()
        times.append({"step": time.perf_counter() - start, "generate": 0.0})
    return times


if __name__ == "__main__":
    system, shape_name, dtype_name, step_count, place = sys.argv[1:]
    claim_device(0)
    if dtype_name == "auto":
        dtype_name = "float32" if cpu_lacks_bf16() else "bfloat16"
    result = {"trl": trl, "plain": plain}[system](
        SHAPES[shape_name], dtype_name, int(step_count), Path(place)
    )
    lines = [json.dumps({f"time/{name}": value for name, value in step.items()}) for step in result]
    Path(place, "metrics.jsonl").write_text("\n".join(lines))
