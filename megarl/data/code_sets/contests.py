"""Rows whose tests are inputs and outputs: the shapes of APPS, TACO, CodeContests and LiveCodeBench."""

import base64
import pickletools
import zlib
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from megarl.data.code_sets.fields import CodeProblem, Row, UnusableRow, from_json, statement
from megarl.sandbox.suite import Suite

_LARGEST_UNPACKED = 1 << 31
_PICKLED_TEXT = {"UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"}
_PICKLE_FRAMING = {"PROTO", "FRAME", "MEMOIZE", "PUT", "BINPUT", "STOP"}
# LeetCode imports these for every solution, so its starter code, and solutions in its style, do not.
LEETCODE_IMPORTS = """\
import bisect, collections, copy, functools, heapq, itertools, math, operator, random, re, string, sys
from operator import *
from string import *
from math import *
from typing import *
from bisect import *
from collections import *
from copy import *
from functools import *
from heapq import *
from itertools import *
from builtins import abs, pow
sys.setrecursionlimit(50000)
"""


def apps_problem(row: Row) -> CodeProblem:
    fields = from_json(row["input_output"], "input_output")
    if not isinstance(fields, Mapping):
        raise UnusableRow("input_output is not an object")
    tests = _pairs(fields.get("inputs"), fields.get("outputs"), "input_output")
    return _problem(row, tests, fields.get("fn_name"))


def code_contests_problem(row: Row) -> CodeProblem:
    if row.get("input_file") or row.get("output_file"):
        raise UnusableRow("it asks for files in place of standard input and output")
    tests = []
    for field in ("public_tests", "private_tests", "generated_tests"):
        part = from_json(row.get(field) or [], field)
        # Columns as Hugging Face stores them, or one object for each test as the original records do.
        columns = isinstance(part, Mapping)
        tests += _pairs(part.get("input"), part.get("output"), field) if columns else _cases(part, field)
    return _problem(row, tests, None)


def live_code_bench_problem(row: Row) -> CodeProblem:
    tests = []
    for field in ("public_test_cases", "private_test_cases"):
        part = row.get(field) or []
        if isinstance(part, str) and not part.lstrip().startswith("["):
            part = unpack(part, field)
        tests += _cases(from_json(part, field), field)
    metadata = from_json(row.get("metadata") or {}, "metadata")
    name = metadata.get("func_name") if isinstance(metadata, Mapping) else None
    if not name and str(row.get("starter_code") or "").strip():
        raise UnusableRow("it has starter code, but no func_name in its metadata")
    return _problem(row, tests, name)


def unpack(packed: str, field: str) -> str:
    """The text in a compressed pickle. The pickle is only parsed, since loading one can run any code."""
    try:
        pickled = zlib.decompressobj().decompress(base64.b64decode(packed), _LARGEST_UNPACKED)
        steps = [(step.name, value) for step, value, _ in pickletools.genops(pickled)]
    except (ValueError, zlib.error) as error:
        raise UnusableRow(f"{field} is neither JSON nor packed tests") from error
    match [step for step in steps if step[0] not in _PICKLE_FRAMING]:
        case [(name, str(text))] if name in _PICKLED_TEXT:
            return text
    raise UnusableRow(f"{field} packs something other than text")


def _pairs(inputs: Any, outputs: Any, field: str) -> list[tuple[Any, Any]]:
    if not (isinstance(inputs, list) and isinstance(outputs, list)):
        raise UnusableRow(f"{field} lacks a list of inputs or of outputs")
    if len(inputs) != len(outputs):
        raise UnusableRow(f"{field} has unequal numbers of inputs and outputs")
    return list(zip(inputs, outputs, strict=True))


def _cases(cases: Any, field: str) -> list[tuple[Any, Any]]:
    try:
        return [(case["input"], case["output"]) for case in cases]
    except (KeyError, TypeError):
        raise UnusableRow(f"{field} must list tests with an `input` and an `output`") from None


def _problem(row: Row, tests: list[tuple[Any, Any]], name: Any) -> CodeProblem:
    """Without the `name` of a function, the tests are standard input and output."""
    if not tests:
        raise UnusableRow("it has no tests")
    if not name:
        tests = [(_text(given), _text(expected)) for given, expected in tests]
        if not any(expected.strip() for _, expected in tests):
            raise UnusableRow("its tests expect no output, so an empty program would pass")
        request = "Write a Python program that reads standard input and prints to standard output."
        return CodeProblem(Suite.stdio(tests), statement(row, request))

    if not isinstance(name, str) or not name.isidentifier():
        raise UnusableRow("the function's name is not a Python name")
    request = f"Your Python code must define `{name}`."
    starter = str(row.get("starter_code") or "").strip("\n")
    if starter.strip():
        request += f" Start from:\n```python\n{starter}\n```"
    stub = LEETCODE_IMPORTS if starter.strip() else ""
    return CodeProblem(Suite.calls(name, _call_tests(tests), stub), statement(row, request))


def _call_tests(tests: list[tuple[Any, Any]]) -> list[tuple[list[Any], list[Any]]]:
    if all(isinstance(value, str) for test in tests for value in test):
        # The textual form: one JSON argument a line, and a JSON result.
        return [
            (
                [from_json(line, "an argument") for line in given.split("\n") if line.strip()],
                [from_json(expected, "a result")],
            )
            for given, expected in tests
        ]
    if not all(isinstance(arguments, list) for arguments, _ in tests):
        raise UnusableRow("with fn_name, each input must be a list of arguments")
    # APPS and TACO wrap every result of some problems in a list, and do not say which.
    wrapped = all(isinstance(expected, list) and len(expected) == 1 for _, expected in tests)
    return [(arguments, [expected[0], expected] if wrapped else [expected]) for arguments, expected in tests]


def _text(value: Any) -> str:
    """Some sets give a stream as a list of lines."""
    if isinstance(value, list):
        return "".join(_text(line).removesuffix("\n") + "\n" for line in value)
    if not isinstance(value, str | int | float):
        raise UnusableRow("without fn_name, inputs and outputs must be text")
    return str(Decimal(value)) if type(value) is int else str(value)
