"""Turns the rows of code data sets into a suite of tests and a statement to ask."""

from dataclasses import replace

from megarl.data.code_sets.assertions import human_eval_problem, mbpp_problem
from megarl.data.code_sets.contests import (
    LEETCODE_IMPORTS,
    apps_problem,
    code_contests_problem,
    live_code_bench_problem,
)
from megarl.data.code_sets.fields import CodeProblem, Row, UnusableRow
from megarl.data.code_sets.ground_truths import with_test_fields
from megarl.data.code_sets.references import reference_solution
from megarl.data.code_sets.terms import cpu_seconds, memory_mb, weights
from megarl.data.columns import is_gap

__all__ = ["CodeProblem", "UnusableRow", "code_problem", "problem_in_test_fields", "reference_solution"]

# The first shape whose fields a row has is the row's.
_SHAPES = {
    ("test_list",): mbpp_problem,
    ("input_output",): apps_problem,
    ("test", "entry_point"): human_eval_problem,
    ("public_tests",): code_contests_problem,
    ("private_tests",): code_contests_problem,
    ("public_test_cases",): live_code_bench_problem,
    ("private_test_cases",): live_code_bench_problem,
}


def code_problem(row: Row) -> CodeProblem | None:
    """None if the row has no tests, in fields of their own or in its ground truth."""
    # Some writers of Parquet store a missing object as one whose fields are all null.
    row = {name: value for name, value in row.items() if not (is_gap(value) or _is_hollow(value))}
    if problem := problem_in_test_fields(row):
        return problem
    if (problem := problem_in_test_fields(with_test_fields(row))) and problem.suite.kind != "stdio":
        # verl's graders import these too, and its prompts have LeetCode's starter code inside them.
        return replace(problem, suite=replace(problem.suite, stub=LEETCODE_IMPORTS))
    return problem


def problem_in_test_fields(row: Row) -> CodeProblem | None:
    """A null field counts as absent, as in a table of mixed rows."""
    for fields, read in _SHAPES.items():
        if all(row.get(field) is not None for field in fields):
            problem = read(row)
            suite = replace(
                problem.suite,
                weights=weights(row, len(problem.suite.tests)),
                cpu_seconds=cpu_seconds(row),
                memory_mb=memory_mb(row),
            )
            return replace(problem, suite=suite)
    return None


def _is_hollow(value: object) -> bool:
    return isinstance(value, dict) and bool(value) and all(inner is None for inner in value.values())
