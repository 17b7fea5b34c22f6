"""The tasks of one source. Of a large one, few rows are tried at the start, and the rest when drawn."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from megarl.data.code_sets import UnusableRow
from megarl.data.columns import has_column
from megarl.data.light_task import LightTask
from megarl.data.rows import Rows
from megarl.data.tasks import TaskMaker
from megarl.errors import UserError
from megarl.records import Task
from megarl.runtime.pulse import PULSE

# A checkpoint's order of tasks depends on these two.
LARGE_ROWS, LARGE_BYTES = 10_000, 1 << 28
_MOST_BYTES_HELD = 1 << 24
_SAMPLE, _MOST_LONG_ROWS = 100, 5000
_REQUEST_TOKENS = 128  # allows for what megarl adds to a statement


class TaskSet:
    """At the start a malformed row is an error. A sound one of no use is left out and counted."""

    def __init__(
        self, rows: Rows, maker: TaskMaker, say: Callable[[str], None], first: int = 0, vet_all: bool = True
    ) -> None:
        """Its rows are numbered from `first`."""
        self.rows, self.first, self._maker, self._say = rows, first, maker, say
        self.is_large = not maker.is_format_1 and (len(rows) > LARGE_ROWS or rows.size > LARGE_BYTES)
        self.is_vetted = vet_all or not self.is_large
        self.tried: dict[int, Task] = {}  # those that were tried at the start, by number
        self.examples: dict[tuple[object, ...], Task] = {}  # one of each kind
        self.having: Counter[str] = Counter()  # how many of the tried have a suite, an answer and so on
        self.unseen = set(maker.data.columns.values())  # mapped columns that none of the tried has
        self._left_out: set[int] = set()
        self._reasons: dict[str, list[int]] = {}
        self.longest = maker.max_prompt_tokens  # no prompt that it gives has more tokens
        if self.is_vetted:
            self._vet(range(len(rows)))
        longest_untried = 0 if self.is_vetted else self._vet_some()
        if not self.tried:
            lines = [f"{rows.source} has no usable rows.", *map(self._rejection, self._reasons)]
            raise UserError("\n".join([*lines, self._advice()] if len(rows) else lines))
        self.longest = max(longest_untried, *(len(task.prompt_ids) for task in self.tried.values()))
        self.numbers: Sequence[int] = list(self.tried) if self.is_vetted else range(first, first + len(rows))
        self._report()
        if maker.rewards == {"code", "math"}:  # the run may start only the rewards that it has seen a use for
            seen = {name for name, part in (("code", "suite"), ("math", "answer")) if self.having[part]}
            self._maker = replace(maker, rewards=seen)

    def task(self, number: int) -> Task | None:
        """None for a row that is left out. A malformed one is too, since it is not worth ending a run for."""
        if number in self.tried or number in self._left_out:
            return self.tried.get(number)
        try:
            task = self._maker.task(number, self.rows[number - self.first])
            if len(task.prompt_ids) > self.longest:
                raise UnusableRow(
                    f"its prompt is over the {self.longest} tokens that the engine has room for"
                )
        except (UnusableRow, ValueError) as reason:
            if self._leave_out(number, str(reason)).bit_count() == 1:  # each time that the count doubles
                self._say(self._rejection(str(reason)))
            return None
        return task

    def _vet(self, positions: Iterable[int]) -> None:
        for position in positions:
            if (number := self.first + position) in self.tried or number in self._left_out:
                continue
            PULSE.tick()
            try:
                task = self._maker.task(number, row := self.rows[position])
            except UnusableRow as reason:
                self._leave_out(number, str(reason))
                continue
            except ValueError as error:
                advice = f" {self._advice()}" if str(error).startswith("the row needs") else ""
                raise UserError(f"{row.origin}: {error}.{advice}") from None
            kind = (str(task.columns.get("data_source")), not task.suite, not task.answer)
            self.having.update(part for part in ("suite", "answer", "given_ids") if getattr(task, part))
            self.having["text_prompt"] += isinstance(task.prompt, str)
            self.unseen = {theirs for theirs in self.unseen if not has_column(task.columns, theirs)}
            if self.rows.size > _MOST_BYTES_HELD:
                task = LightTask(task, self._maker, self.rows, position)
            self.tried[number] = task
            self.examples.setdefault(kind, task)

    def _vet_some(self) -> int:
        """Tries the rows likeliest to fail, and a spread of others. Returns a bound on the rest's prompts."""
        rows = self.rows
        sizes = np.concatenate([file.index.prompt_bytes for file in rows.files])
        by_size = np.argsort(-sizes, kind="stable")
        kinds = {
            kind: first + position
            for first, file in zip(rows.firsts, rows.files, strict=False)
            for kind, position in file.index.kinds.items()
        }
        spread = range(0, len(rows), len(rows) // _SAMPLE + 1)
        self._vet(
            sorted({*kinds.values(), *spread, *by_size[:_SAMPLE].tolist(), *by_size[-_SAMPLE:].tolist()})
        )
        # A token covers at least a byte, and the shortest prompt has all that the template adds.
        added = min((len(task.prompt_ids) for task in self.tried.values()), default=0) + _REQUEST_TOKENS
        doubtful = int((sizes + added > self.longest).sum())
        count = max(min(doubtful, _MOST_LONG_ROWS), _SAMPLE)
        self._vet(sorted(by_size[:count].tolist()))
        return min(int(sizes[by_size[count:]].max(initial=0)) + added, self.longest)

    def _leave_out(self, number: int, reason: str) -> int:
        self._left_out.add(number)
        (numbers := self._reasons.setdefault(reason, [])).append(number)
        return len(numbers)

    def _rejection(self, reason: str) -> str:
        numbers, so_far = self._reasons[reason], "" if self.is_vetted else " so far"
        origin = self.rows[min(numbers) - self.first].origin
        return f"Left out {len(numbers)} of {len(self.rows)} rows{so_far}. The first is {origin}: {reason}."

    def _advice(self) -> str:
        names = ", ".join(self.rows.names)
        return f"Its columns are: {names:.300}. data.columns maps other names, as in {{question: query}}."

    def _report(self) -> None:
        if self.is_vetted:
            self._say(f"Data: {len(self.tried)} tasks from {self.rows.source}")
        else:
            tried = len(self.tried) + len(self._left_out)
            self._say(
                f"Data: {len(self.rows)} rows from {self.rows.source}. {tried} were tried, the longest among "
                "them. The rest are tried when drawn."
            )
        for reason in self._reasons:
            self._say(self._rejection(reason))
