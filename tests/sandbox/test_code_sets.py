import base64
import json
import os
import pickle
import zlib

import pytest
from human_eval.data import read_problems

from megarl.data.code_sets import UnusableRow, code_problem, reference_solution
from megarl.sandbox import extract_program

TESTS = ["assert add(1, 2) == 3", "assert add(20, 22) == 42"]


STREAMS = {"input_output": {"inputs": ["1 2", "3 4"], "outputs": ["3", "7"]}}
SUM = "print(sum(map(int, input().split())))"


@pytest.fixture
def grade(local_pool):
    """Reading rows is the same for every runtime."""
    return lambda program, suite: local_pool.submit(program, suite).result()


def packed(value):
    return base64.b64encode(zlib.compress(pickle.dumps(value))).decode()


def status(grade, row, completion):
    suite = pickle.loads(pickle.dumps(code_problem(row).suite))
    return grade(extract_program(completion, suite), suite).status


@pytest.mark.parametrize("row", [{"question": "1 + 1?", "answer": "2"}, {"prompt": "Hi", "test_list": None}])
def test_a_row_without_test_fields_is_not_a_code_problem(row):
    assert code_problem(row) is None


@pytest.mark.parametrize(
    "row",
    [
        {"test_list": []},
        {"test_list": ["", "# assert f() == 1"]},
        {"test_list": ["f(1) == 1"]},
        {"test_list": ["assert True"]},
        {"test_list": ["def test_f():\n    assert f() == 1"]},
        {"test_list": ["assert f( == 1"]},
        {"test_list": [1]},
        {"test_list": TESTS, "test_setup_code": "x ="},
        {"input_output": ""},
        {"input_output": "[]"},
        {"input_output": {"inputs": [], "outputs": []}},
        {"input_output": {"inputs": ["1", "2"], "outputs": ["1"]}},
        {"input_output": {"inputs": ["1"], "outputs": ["\n"]}},
        {"input_output": {"inputs": ["1"], "outputs": [None]}},
        {"input_output": {"inputs": [1], "outputs": [1], "fn_name": "f"}},
        {"test": "def check(candidate):\n    pass", "entry_point": "f", "prompt": "def f(): ..."},
        {"public_tests": {"input": [], "output": []}, "private_tests": {"input": [], "output": []}},
        {"public_tests": {"input": ["1"], "output": ["1"]}, "input_file": "input.txt"},
        {"public_tests": [{"input": "1"}]},
        {"public_test_cases": "[]", "private_test_cases": "not packed"},
        {"public_test_cases": '[{"input": "1", "output": "1"}]', "starter_code": "def f():"},
        {**STREAMS, "time_limit": "soon"},
        {**STREAMS, "time_limit": -1},
        {**STREAMS, "memory_limit": 268435456},
        {**STREAMS, "test_weights": [1]},
        {**STREAMS, "test_weights": [0, 0]},
        {**STREAMS, "test_weights": [1, -1]},
    ],
    ids=str,
)
def test_a_row_without_a_usable_test_is_rejected(row):
    with pytest.raises(UnusableRow):
        code_problem(row)


@pytest.mark.parametrize(
    ("test", "reference", "names"),
    [
        ("assert sum(f(1)) == len(set(g(2)))", None, {"f", "g"}),
        ("assert math.isclose(area(1), 3.14)", None, {"area"}),
        ("assert abs(sum(10, 15) - 6) < 1", None, {"sum"}),
        ("assert max([Pair(1)]) == 1", "class Pair: ...\ndef max(pairs): ...", {"Pair", "max"}),
        ("def check(g):\n    assert g(1)\ncheck(f)", None, {"f"}),
        ("from math import sqrt\nassert f(sqrt(4))", None, {"f"}),
        ("assert Maths.double(1) == 2", None, {"Maths"}),
    ],
)
def test_the_names_under_test_are_found(test, reference, names):
    assert set(code_problem({"test_list": [test], "code": reference}).suite.names) == names


def test_statements():
    asked = code_problem({"text": "Add.", "test_list": TESTS}).statement
    assert asked.startswith("Add.") and "`add`" in asked and "```python" in asked
    assert TESTS[0] in asked and "42" not in asked
    assert "42" not in code_problem({"text": "Add.", "test_list": TESTS[1:]}).statement
    assert code_problem({"prompt": "Add.", "text": "Add.", "test_list": TESTS}).statement is None
    sanitized = {"prompt": "Add.", "test_list": TESTS, "test_imports": [], "source_file": "a.ipynb"}
    assert code_problem(sanitized).statement == asked
    streams = {"question": "Echo.", "input_output": {"inputs": ["1"], "outputs": ["1"]}}
    assert "standard input" in code_problem(streams).statement


def test_setup_code_builds_the_solutions_objects(grade):
    row = {
        "test_imports": ["from math import floor"],
        "test_setup_code": "root = Node()\r\nroot.left = Node()",
        "test_list": ["assert floor(height(root)) == 2"],
    }
    program = "class Node: left = None\ndef height(node): return 1 + height(node.left) if node else 0"
    assert status(grade, row, program) == "passed"


@pytest.mark.parametrize(
    "fields",
    [
        {"inputs": ["1\n2\n"], "outputs": ["3\n"]},
        {"inputs": [["1", "2"]], "outputs": [[3]], "fn_name": None},
        {"inputs": [[1, 2]], "outputs": [3], "fn_name": "add"},
        {"inputs": [[1, 2]], "outputs": [[3]], "fn_name": "add"},
        {"inputs": ["1\n2"], "outputs": ["3"], "fn_name": "add"},
    ],
)
@pytest.mark.parametrize("form", [dict, json.dumps])
def test_input_output_rows(grade, fields, form):
    program = "def add(a, b): return a + b\nif __name__ == '__main__': print(add(int(input()), int(input())))"
    assert status(grade, {"input_output": form(fields)}, program) == "passed"
    assert status(grade, {"input_output": form(fields)}, program.replace("+", "-")) == "wrong_answer"


def test_starter_code_and_a_result_of_5000_digits(grade):
    starter = "class Solution:\n    def power(self, xs: List[int]) -> int:\n"
    fields = f'{{"inputs": [[[4999]]], "outputs": [1{"0" * 4999}], "fn_name": "power"}}'
    row = {"question": "Raise.", "starter_code": starter, "input_output": fields}
    assert starter in code_problem(row).statement
    assert status(grade, row, f"{starter}        return 10 ** xs[0]") == "passed"


def test_human_eval_references_pass_and_empty_bodies_fail(pool):
    rows, grade = read_problems().values(), lambda *job: pool.submit(*job).result()
    assert [status(grade, row, row["canonical_solution"]) for row in rows] == ["passed"] * 164
    assert "passed" not in {status(grade, row, "    pass") for row in rows}


def test_human_eval_helpers_cannot_be_redefined(grade):
    cheat = "def poly(xs, x): return 0\ndef find_zero(xs): return 0.0"
    assert status(grade, read_problems()["HumanEval/32"], cheat) == "wrong_answer"


@pytest.mark.parametrize(
    ("row", "tests"),
    [
        ({"test_list": ["s = Stack()", "s.push(1)", "assert s.pop() == 1"]}, 1),
        ({"test_list": ["s = Stack()\nassert s.push(1) is None", "assert s.pop() == 1"]}, 1),
        ({"test_list": ["assert not s.push(1)", "assert s.pop() == 1"], "test_setup_code": "s = Stack()"}, 1),
        ({"test_list": ["s = Stack()\nassert s.push(1) is None", "s = Stack()\nassert not s.items"]}, 2),
    ],
)
def test_items_that_build_on_one_another_are_one_test(grade, row, tests):
    program = "class Stack:\n def __init__(s): s.items = []; s.push, s.pop = s.items.append, s.items.pop"
    assert len(code_problem(row).suite.tests) == tests
    assert status(grade, row, program) == "passed"


@pytest.mark.parametrize(
    ("fields", "seconds", "megabytes"),
    [
        ({"time_limit": "1.5 seconds", "memory_limit": "256.0 megabytes"}, 1.5, 256),
        ({"time_limit": "0.5 - 2 seconds", "memory_limit": "50000 bytes"}, 2, None),
        ({"time_limit": "500 ms", "memory_limit": "1 GB"}, 0.5, 1024),
        ({"time_limit": "3s", "memory_limit": 64}, 3, 64),
        ({"time_limit": {"seconds": 2, "nanos": 500_000_000}, "memory_limit_bytes": 1 << 27}, 2.5, 128),
        ({"time_limit": None, "memory_limit": "", "memory_limit_bytes": 0}, None, None),
    ],
)
def test_a_rows_own_limits(fields, seconds, megabytes):
    suite = code_problem(STREAMS | fields).suite
    assert (suite.cpu_seconds, suite.memory_mb) == (seconds, megabytes)


def test_code_contests_rows(grade):
    row = {
        "description": "Add.",
        "public_tests": {"input": ["1 2\n"], "output": ["3\n"]},
        "private_tests": {"input": [], "output": []},
        "generated_tests": [{"input": "3 4\n", "output": "7\n"}],
        "solutions": {"language": [2, 1, 3], "solution": ["int main() {}", "print(raw_input())", SUM]},
        "input_file": "",
    }
    assert code_problem(row).statement.startswith("Add.") and reference_solution(row) == SUM
    assert (status(grade, row, SUM), status(grade, row, "input(); print(3)")) == ("passed", "wrong_answer")


def test_apps_references_in_python_2_are_passed_over():
    assert reference_solution({"solutions": json.dumps(["print 3", SUM])}) == SUM
    assert reference_solution({"solutions": ""}) is None


@pytest.mark.parametrize("form", [packed, str])
def test_live_code_bench_rows(grade, form):
    row = {
        "question_content": "Count.",
        "starter_code": "class Solution:\n    def count(self, xs: List[str], x: str) -> int:\n        ",
        "public_test_cases": json.dumps([{"input": '["a"]\n"a"', "output": "1", "testtype": "functional"}]),
        "private_test_cases": form(
            json.dumps([{"input": '["a"]\n"b"', "output": "0", "testtype": "functional"}])
        ),
        "metadata": '{"func_name": "count"}',
    }
    assert "`count`" in code_problem(row).statement
    assert status(grade, row, row["starter_code"] + "return Counter(xs)[x]") == "passed"
    assert status(grade, row, row["starter_code"] + "return 1") == "wrong_answer"
    streams = [{"input": "1 2\n", "output": "3\n", "testtype": "stdin"}]
    row |= {"starter_code": "", "metadata": "{}", "public_test_cases": "[]"}
    assert status(grade, row | {"private_test_cases": form(json.dumps(streams))}, SUM) == "passed"


def test_packed_tests_are_never_unpickled(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(UnusableRow, match="something other than text"):
        code_problem({"private_test_cases": packed(MakesFolder())})
    assert not (tmp_path / "made").exists()


CALLS = {"inputs": ["1\n2"], "outputs": ["3"], "fn_name": "add"}
CHECK = "def check(candidate):\n    assert candidate(1, 2) == 3\n\ncheck(Solution().add)"
METHOD = "class Solution:\n    def add(self, a, b) -> Optional[int]:\n        return a + b"


@pytest.mark.parametrize(
    ("truth", "program"),
    [
        (json.dumps(STREAMS["input_output"]), SUM),
        (STREAMS["input_output"] | {"fn_name": None, "functional": None}, SUM),
        (json.dumps([{"input": "1 2", "output": "3", "testtype": "stdin"}]), SUM),
        (packed(json.dumps(CALLS)), METHOD),
        (json.dumps([{"input": "1\n2", "output": "3", "metadata": {"func_name": "add"}}]), METHOD),
        (json.dumps({"functional": CHECK}), METHOD),
        (json.dumps({"assert_case": TESTS}), "def add(a, b):\n    return a + b"),
    ],
)
def test_verls_ground_truth_may_hold_the_tests(grade, truth, program):
    row = {"prompt": [{"role": "user", "content": "Add."}], "reward_model": {"ground_truth": truth}}
    row["input_output"] = {"inputs": None, "outputs": None}
    assert code_problem(row).statement is None
    assert status(grade, row, f"```python\n{program}\n```") == "passed"
    wrong = program.replace("+", "-").replace("sum", "max")
    assert status(grade, row, f"```python\n{wrong}\n```") == "wrong_answer"


def test_a_ground_truth_that_is_an_answer_is_no_test_and_a_damaged_one_is_no_answer():
    for truth in ("{1, 2}", "[1, 2]", "72", '{"target": 3}', {"target": 3}, None):
        assert code_problem({"reward_model": {"ground_truth": truth}}) is None
    with pytest.raises(UnusableRow, match="not valid JSON"):
        code_problem({"reward_model": {"ground_truth": '{"inputs": ["1"], "outp'}})
