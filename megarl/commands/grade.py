"""`megarl grade`."""

import json
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pydantic import Field

from megarl.config.code_reward import CodeRewardConfig
from megarl.config.data import Source
from megarl.config.reader import read_overrides
from megarl.config.sandbox import SandboxConfig
from megarl.config.section import Section, Text
from megarl.data.code_sets import CodeProblem, UnusableRow, code_problem, reference_solution
from megarl.data.columns import with_known_names
from megarl.data.rows import Row, Rows, read_rows
from megarl.errors import UserError
from megarl.sandbox import Pool, Status, Verdict
from megarl.sandbox.extract import with_stub
from megarl.sandbox.marking import reward_for, start_marking

# What stands for a verdict where there is nothing to grade, or nothing to grade by.
_UNUSABLE_ROW = "unusable_row"
_NO_REFERENCE = "no_reference"


class _DataSettings(Section):
    columns: dict[Text, Text] = Field(default_factory=dict)
    config: Text | None = None
    split: Text | None = None


class GradeSettings(Section):
    data: _DataSettings = _DataSettings()
    sandbox: SandboxConfig = SandboxConfig()
    rewards: list[CodeRewardConfig] = Field(default=[CodeRewardConfig()], min_length=1, max_length=1)


class _Entry(NamedTuple):
    row_number: int
    completion: str | None  # None: the row's own solution


class _Ungraded(NamedTuple):
    status: str
    detail: str


type _Wait = Callable[[], tuple[float | None, Verdict | _Ungraded]]


def run_grading(data: str, completions: str | None, overrides: Sequence[str]) -> None:
    """Without `completions`, grades the rows' own solutions."""
    # With the list in place, its keys can be set as in training: rewards.0.partial_credit=true.
    settings = read_overrides(GradeSettings, ["rewards=[{}]", *overrides])
    rows = Rows(Source(path=data, config=settings.data.config, split=settings.data.split))
    if completions is None:
        entries = [_Entry(index, None) for index in range(len(rows))]
    else:
        entries = [_read_entry(line, len(rows)) for line in read_rows(completions)]
    if not entries:
        raise UserError(f"{completions or data} holds nothing to grade.")
    graded = {
        index: _named(rows[index], settings) for index in sorted({entry.row_number for entry in entries})
    }
    problems = {index: _read_problem(row) for index, row in graded.items()}
    unusable = [problem for problem in problems.values() if isinstance(problem, _Ungraded)]
    if len(unusable) == len(problems):
        raise UserError(f"No row to grade has usable tests. {unusable[0].detail}.")

    with Pool(settings.sandbox) as pool:
        print(f"Sandbox: {pool.description}", file=sys.stderr)
        began, reward = time.monotonic(), settings.rewards[0]
        waits = [_start(pool, reward, graded[index], problems[index], text) for index, text in entries]
        lines = [
            _print_line(entry.row_number, wait, reward.weight)
            for entry, wait in zip(entries, waits, strict=True)
        ]
        print(_summary(lines, time.monotonic() - began), file=sys.stderr)
        if settings.sandbox.nodes:
            counts = (f"{count} on {node or 'this node'}" for node, count in pool.graded.items())
            print(f"Distinct programs: {', '.join(counts)}.", file=sys.stderr)


def _named(row: Row, settings: GradeSettings) -> Row:
    return Row(row.origin, with_known_names(row.columns, settings.data.columns))


def _read_entry(line: Row, rows: int) -> _Entry:
    index, completion = line.columns.get("index"), line.columns.get("completion")
    if "index" not in line.columns:
        raise UserError(f"{line.origin} has no `index`. Its keys are: {', '.join(line.columns):.200}.")
    # pandas writes 3.0 for 3.
    if isinstance(index, bool) or not isinstance(index, int | float) or index not in range(rows):
        raise UserError(
            f"{line.origin}: `index` is {json.dumps(index):.40}. "
            f"It must be a row's number from 0, and the data has {rows} rows."
        )
    if not isinstance(completion, str):
        raise UserError(f"{line.origin}: `completion` must be text, and is {json.dumps(completion):.40}.")
    return _Entry(int(index), completion)


def _read_problem(row: Row) -> CodeProblem | _Ungraded:
    try:
        return code_problem(row.columns) or _Ungraded(_UNUSABLE_ROW, f"{row.origin}: it has no test fields")
    except UnusableRow as reason:
        return _Ungraded(_UNUSABLE_ROW, f"{row.origin}: {reason}")


def _start(
    pool: Pool, config: CodeRewardConfig, row: Row, problem: CodeProblem | _Ungraded, completion: str | None
) -> _Wait:
    if isinstance(problem, _Ungraded):
        return lambda: (None, problem)
    if completion is not None:
        prompt = row.columns.get("prompt")
        continued = prompt if problem.statement is None and isinstance(prompt, str) else ""
        return start_marking(pool, config, problem.suite, completion, continued)
    try:
        if (solution := reference_solution(row.columns)) is None:
            raise UnusableRow("it has no solution in Python 3")
    except UnusableRow as reason:
        missing = _Ungraded(_NO_REFERENCE, f"{row.origin}: {reason}")
        return lambda: (None, missing)
    future = pool.submit(with_stub(solution, problem.suite), problem.suite, config.partial_credit)
    return lambda: (reward_for(future.result(), config), future.result())


def _print_line(index: int, wait: _Wait, weight: float) -> dict[str, Any]:
    line: dict[str, Any] = {"index": index, "reward": None}
    try:
        reward, verdict = wait()
    except UserError as error:
        print(json.dumps(line | {"status": Status.INFRASTRUCTURE_ERROR, "detail": str(error)}), flush=True)
        raise
    line |= {"reward": reward and weight * reward, "status": verdict.status, "detail": verdict.detail}
    print(json.dumps(line), flush=True)
    return line


def _summary(lines: list[dict[str, Any]], seconds: float) -> str:
    counts = Counter(line["status"] for line in lines)
    rewards = [line["reward"] for line in lines if line["reward"] is not None]
    mean = f"; mean reward {sum(rewards) / len(rewards):.4g}" if rewards else ""
    statuses = ", ".join(f"{count} {status}" for status, count in counts.most_common())
    return f"Graded {len(rewards)} of {len(lines)} in {seconds:.1f} s: {statuses}{mean}."
