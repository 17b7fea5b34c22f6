"""Turns a row into a task."""

import re
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from decimal import Decimal
from typing import TYPE_CHECKING, Any

from megarl.config.data import DataConfig
from megarl.data.code_sets import CodeProblem, UnusableRow, code_problem, problem_in_test_fields
from megarl.data.columns import STATEMENT_COLUMNS, ground_truth, is_gap, with_known_names
from megarl.data.store import Row
from megarl.records import Messages, Task
from megarl.rewards.answers import boxed, final_answer

if TYPE_CHECKING:
    from megarl.data.tokenizer import Tokenizer

_ASK_FOR_BOX = "\n\nPut your final answer in \\boxed{}."
# An object or a list of strings, such as tests in a form that megarl does not know.
_STRUCTURE = re.compile(r"""\s*"?[\[{][\s{\\]*["']""")
_WANTED = {"code": "tests (such as `test_list` or `input_output`)", "math": "`answer`"}


@dataclass(frozen=True)
class TaskMaker:
    """What a run asks of a row."""

    tokenizer: "Tokenizer"
    context: int  # the tokens of a prompt and its completion that the model has room for
    max_new_tokens: int
    rewards: Set[str]  # their types
    data: DataConfig = field(default_factory=DataConfig)
    given_column: str | None = None  # the column with text for the cross-entropy
    names: Sequence[str] = ()  # reward functions get every column, also for a row that leaves one out
    # A run that began with format 1 keeps the tasks that it had, so it recognises no more than that did.
    is_format_1: bool = False

    @property
    def max_prompt_tokens(self) -> int:
        return min(self.context - self.max_new_tokens, self.data.max_prompt_tokens or self.context)

    def columns(self, row: Row) -> dict[str, Any]:
        columns = dict.fromkeys(self.names) | row.columns
        return columns if self.is_format_1 else with_known_names(columns, self.data.columns)

    def problem(self, columns: dict[str, Any]) -> CodeProblem | None:
        try:
            return (problem_in_test_fields if self.is_format_1 else code_problem)(columns)
        except UnusableRow:
            if "code" in self.rewards:
                raise
            return None

    def task(self, index: int, row: Row) -> Task:
        """Raises ValueError for a malformed row, and UnusableRow for a sound one that is of no use."""
        problem = self.problem(columns := self.columns(row))
        answer = self._answer(columns) if "math" in self.rewards and not problem else None
        prompt = self._prompt(columns, problem, _ASK_FOR_BOX if answer else "")
        if self.rewards <= {"code", "math"} and answer is None and not (problem and "code" in self.rewards):
            raise UnusableRow(f"it has no {' and no '.join(_WANTED[name] for name in sorted(self.rewards))}")
        if prompt is None:
            raise ValueError(
                f"the row needs `prompt`, or a statement in one of {', '.join(STATEMENT_COLUMNS)}"
            )
        prompt_ids = self.tokenizer.encode(prompt, self._template_options(prompt, columns))
        if not prompt_ids:
            raise ValueError("the prompt has no tokens")
        if len(prompt_ids) > (most := self.max_prompt_tokens):
            limit = "of data.max_prompt_tokens" if most == self.data.max_prompt_tokens else None
            raise UnusableRow(
                f"its prompt is over the {most} tokens {limit or 'that the model has room for'}"
            )
        given = _as_text(columns.get(self.given_column)) if self.given_column else None
        if not isinstance(given, str | None):
            raise ValueError(f"`{self.given_column}` must be text")
        given_ids = self.tokenizer.encode_completion(given) if given else []
        if len(prompt_ids) + len(given_ids) > self.context:
            raise UnusableRow(f"its prompt and `{self.given_column}` do not fit the model's context")
        suite, thinks = problem.suite if problem else None, self.tokenizer.starts_thinking(prompt_ids)
        return Task(index, row.origin, prompt, prompt_ids, columns, suite, answer, given_ids, thinks)

    def _answer(self, columns: dict[str, Any]) -> str | None:
        """`answer` may be the bare answer, a number, or a worked solution that ends in it."""
        if not isinstance(
            stored := ground_truth(columns, self.is_format_1), str | int | float | Decimal | None
        ):
            raise UnusableRow("its answer is neither text nor a number")
        if not self.is_format_1:
            if not (stored := _as_text(stored)):
                return boxed(str(columns.get("solution"))) or None
            if _STRUCTURE.match(stored) and stored != columns.get("answer"):
                raise UnusableRow("its ground truth is a list or an object, and no known form of tests")
        return None if stored is None else final_answer(str(stored)) or str(stored).strip() or None

    def _prompt(self, columns: dict[str, Any], problem: CodeProblem | None, request: str) -> Any:
        prompt = _as_text(columns.get("prompt"))
        if problem and problem.statement:
            return self._chat([{"role": "user", "content": problem.statement}])
        if prompt is None:
            for statement in (_as_text(columns.get(name)) for name in STATEMENT_COLUMNS):
                if isinstance(statement, str) and statement.strip():
                    return self._chat([{"role": "user", "content": statement + request}])
        return self._chat(prompt) if isinstance(prompt, list) else prompt

    def _chat(self, messages: list[Any]) -> Messages:
        messages = [
            each | {"content": _content(each.get("content"))} if isinstance(each, dict) else {}
            for each in messages
        ]
        if self.data.system_prompt and messages and messages[0].get("role") != "system":
            return [{"role": "system", "content": self.data.system_prompt}, *messages]
        return messages

    def _template_options(self, prompt: Any, columns: dict[str, Any]) -> dict[str, Any]:
        is_chat = isinstance(prompt, list) and all(
            isinstance(message.get(key), str) for message in prompt for key in ("role", "content")
        )
        if not (prompt and (is_chat or isinstance(prompt, str))):
            raise ValueError("`prompt` must be text, or a list of messages with text in `role` and `content`")
        if not is_chat or self.is_format_1:
            return {}
        if not isinstance(own := _as_text(columns.get("chat_template_kwargs")) or {}, dict):
            raise ValueError("`chat_template_kwargs` must be an object")
        return {name: value for name, value in own.items() if value is not None}


def _as_text(value: Any) -> Any:
    """A number as it would be written. pandas writes NaN for a gap, and 3.0 for 3 in a column with gaps."""
    if isinstance(value, float):
        return None if is_gap(value) else format(Decimal(repr(value)), "f").removesuffix(".0")
    return format(Decimal(value), "f") if type(value) in (int, Decimal) else value


def _content(content: Any) -> Any:
    """OpenAI's form has a list of parts."""
    is_parts = isinstance(content, list) and all(isinstance(part, dict) for part in content)
    if is_parts and all(isinstance(part.get("text"), str) for part in content):
        return "".join(part["text"] for part in content)
    return _as_text(content)
