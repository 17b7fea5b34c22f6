"""Rows in verl's form, whose ground truth holds the tests. They are put into one of the other shapes."""

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from megarl.data.code_sets.contests import unpack
from megarl.data.code_sets.fields import Row, UnusableRow, from_json
from megarl.data.columns import ground_truth

# JSON with an object in it, or base64 of what zlib makes. Anything else is an answer.
_STORED_TESTS = re.compile(r"\s*(?:\[\s*)?\{|(eJ)[\w+/=]{30}")


def with_test_fields(row: Row) -> Row:
    """The row as it is, if its ground truth holds no tests."""
    tests = ground_truth(row)
    if isinstance(tests, str) and (start := _STORED_TESTS.match(tests)):
        with suppress(UnusableRow):
            tests = from_json(unpack(tests, "ground_truth") if start[1] else tests, "ground_truth")
        if isinstance(tests, str) and re.match(r'\s*\{\s*"(inputs|outputs|fn_name)"', tests):
            raise UnusableRow("the tests in its ground truth are not valid JSON")
    return {**row, **_fields(tests)}


def _fields(tests: Any) -> dict[str, Any]:
    if isinstance(tests, Mapping):
        # Parquet gives every row the fields of all, as null.
        tests = {name: value for name, value in tests.items() if value is not None}
    match tests:
        case {"assert_case": list(cases)} if any(cases):
            return {"test_list": cases}
        case {"inputs": _, "outputs": _}:
            return {"input_output": tests}
        case {"functional": script}:
            return {"test_list": [script]}
        case {"pytest": _}:
            raise UnusableRow("its tests need pytest")
        case [{"input": _, "output": _} as first, *_]:
            return {"public_test_cases": tests, "metadata": first.get("metadata")}
    return {}
