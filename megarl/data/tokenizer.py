"""The one place where text becomes ids, and ids become text."""

import json
from pathlib import Path
from typing import Any

from jinja2 import TemplateError
from transformers import AutoTokenizer

from megarl.errors import UserError
from megarl.records import Messages

_TAGS = ("<think>", "</think>", "<answer>", "</answer>")  # rewards read these, even where they are special
_MARK = "megarl-marks-this-place"


class Tokenizer:
    def __init__(
        self, folder: Path, tools: list[dict[str, Any]] | None = None, options: dict[str, Any] | None = None
    ) -> None:
        """`options` are for the chat template."""
        # Chat models often name one id that ends a document and another that ends a turn, in different files.
        stop_ids = set()
        for path in filter(Path.exists, (folder / "config.json", folder / "generation_config.json")):
            try:
                named = json.loads(path.read_bytes()).get("eos_token_id")
            except ValueError as error:
                raise UserError(f"Cannot read {path}: {error}") from None
            stop_ids.update(named if isinstance(named, list) else [named])
        try:
            self._tokenizer = AutoTokenizer.from_pretrained(folder)
        except (OSError, ValueError) as error:
            raise UserError(f"Cannot load a tokenizer from {folder}: {error}") from None
        if len(self._tokenizer) <= len(self._tokenizer.all_special_ids):
            raise UserError(f"{folder} lacks its tokenizer's files, such as tokenizer.json.")
        stop_ids.add(self._tokenizer.eos_token_id)
        self.stop_ids: frozenset[int] = frozenset(stop_ids - {None})
        added = self._tokenizer.added_tokens_decoder.items()
        self._hidden_ids = {index for index, token in added if token.special and token.content not in _TAGS}
        self._options = {"tools": tools, "add_generation_prompt": True} | (options or {})
        self._control_texts = [
            token.content for _, token in added if token.special or token.content[:1] == "<"
        ]
        question = [{"role": "user", "content": _MARK}]
        if tools and not (
            self._tokenizer.chat_template
            and self._render(question) != self._render(question, {"tools": None})
        ):
            raise UserError(
                f"rollout.pipeline has tools, but the chat template in {folder} does not list tools."
            )

    def encode(self, prompt: str | Messages, options: dict[str, Any] | None = None) -> list[int]:
        """Raises ValueError for a prompt that this model cannot be given."""
        text = prompt if isinstance(prompt, str) else self._render(prompt, options)
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError("the prompt holds half of a surrogate pair, which is no character") from None
        # What comes out of a chat template already has its BOS.
        bos = self._tokenizer.bos_token
        is_plain = isinstance(prompt, str) and not (bos and text.startswith(bos))
        return self._tokenizer.encode(text, add_special_tokens=is_plain)

    def encode_completion(self, text: str) -> list[int]:
        """For text that a data set gives. It ends as a completion would."""
        end = self._tokenizer.eos_token_id
        return self._tokenizer.encode(text, add_special_tokens=False) + ([] if end is None else [end])

    def encode_fragment(self, text: str) -> list[int]:
        return self._tokenizer.encode(text.encode(errors="replace").decode(), add_special_tokens=False)

    def encode_reply(self, messages: Messages, after: int) -> list[int]:
        """From the end of the model's words, whose last id is `after`, to the start of its next turn.

        The conversation is not rendered again, since templates rewrite earlier turns.
        """
        opening = [{"role": "user", "content": "."}, {"role": "assistant", "content": _MARK}]
        plain = [message | {"content": self._defused(message["content"])} for message in messages]
        ids = self.encode_fragment(self._render(opening + plain).partition(_MARK)[2])
        is_closed = after in self.stop_ids and ids and ids[0] in self.stop_ids
        return ids[1:] if is_closed else ids

    def _defused(self, text: str) -> str:
        """A program's output must not be able to end a turn, so a zero-width space breaks such tokens."""
        for control in self._control_texts:
            text = text.replace(control, f"{control[:1]}\u200b{control[1:]}")
        return text

    def vocabulary(self) -> dict[str, int]:
        return self._tokenizer.get_vocab()

    def spell(self, ids: list[int]) -> str:
        """With special tokens, as vLLM's /detokenize gives it."""
        return self._tokenizer.decode(ids)

    def starts_thinking(self, prompt_ids: list[int]) -> bool:
        """Some chat templates open the think block for the model."""
        return self._tokenizer.decode(prompt_ids[-8:]).rstrip().endswith("<think>")

    def template_reads(self, name: str) -> bool:
        return name in str(self._tokenizer.chat_template)

    def _render(self, messages: Messages, options: dict[str, Any] | None = None) -> str:
        if not self._tokenizer.chat_template:
            raise ValueError("the model has no chat template, so give the row a string in `prompt`")
        # Parquet gives every message the fields of all, as null, and templates ask which fields there are.
        messages = [{key: value for key, value in each.items() if value is not None} for each in messages]
        try:
            return self._tokenizer.apply_chat_template(
                messages, **self._options | (options or {}) | {"tokenize": False}
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the model's chat template refuses these messages ({error})") from None

    def decode(self, prompt_ids: list[int], completion_ids: list[int]) -> str:
        """The text of a completion, without special tokens."""
        # SentencePiece drops a space at the start of what it decodes, which would spoil an indented function
        # body. So decode with the end of the prompt in front, and take that off again.
        lead_ids = prompt_ids[-4:]
        lead, whole = (
            self._tokenizer.decode(
                [each for each in ids if each not in self._hidden_ids], clean_up_tokenization_spaces=False
            )
            for ids in (lead_ids, lead_ids + completion_ids)
        )
        return whole[len(lead) :]
