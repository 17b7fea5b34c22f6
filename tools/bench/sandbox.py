"""Short, uncached tests a second: the sandbox against one process for each test.

    python -m tools.bench.sandbox sandbox.runtime=apptainer [sandbox.image=...]

All three ways keep every core busy, run the same programs, and check each result.
They take turns in several rounds, so that other load falls on all alike, and the median round is shown.
"""

import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from rich.console import Console
from rich.table import Table

from megarl.commands.image import ImageSettings
from megarl.config.reader import read_overrides
from megarl.sandbox import Pool, Status, Suite

ROUNDS = 5
SECONDS_A_TURN = 0.6
KINDS = ["input and output", "calls", "assertions", "assertions with code"]
CORES = len(os.sched_getaffinity(0))
FUNCTION = "def add(a, b):\n    return a + b\n"
SCRIPT = FUNCTION + "print(add(*map(int, input().split())))\n"
serial_numbers = itertools.count()


def workload(kind: str, tests: int) -> tuple[str, Suite, str]:
    """The program, its suite, and a script that is one of its tests and prints 3."""
    if kind == "input and output":
        return SCRIPT, Suite.stdio((f"{n} 2\n", f"{n + 2}\n") for n in range(tests)), SCRIPT
    if kind == "calls":
        suite = Suite.calls("add", [([n, 2], [n + 2]) for n in range(tests)])
        return FUNCTION, suite, FUNCTION + "print(add(1, 2))"
    # Tests with code of their own need a fresh checker for each program.
    test = "assert add({0}, 2) == {0} + 2" if kind == "assertions" else "x = {0}\nassert add(x, 2) == x + 2"
    suite = Suite.assertions(["add"], map(test.format, range(tests)))
    return FUNCTION, suite, FUNCTION + "assert add(1, 2) == 3\nprint(3)"


def in_sandbox(pool: Pool, program: str, suite: Suite) -> int:
    verdict = pool.submit(f"{program}# {next(serial_numbers)}", suite).result()
    assert verdict.status is Status.PASSED, verdict
    return len(suite.tests)


def in_process(python: list[str], script: str) -> int:
    done = subprocess.run([*python, "-c", script], input=b"1 2\n", capture_output=True)
    assert done.stdout == b"3\n", done.stderr
    return 1


def rate(run_tests: Callable[[], int]) -> float:
    began = time.monotonic()

    def keep_running(_: int) -> int:
        tests = 0
        while time.monotonic() - began < SECONDS_A_TURN:
            tests += run_tests()
        return tests

    with ThreadPoolExecutor(CORES) as threads:
        return sum(threads.map(keep_running, range(CORES))) / (time.monotonic() - began)


def plain_python(image: str) -> str:
    """A folder's Python may run outside it. A SIF's cannot, and then megarl's own stands in."""
    inside = Path(image, "usr/bin/python3")
    return str(inside) if inside.exists() else os.path.realpath(sys.executable)


def main() -> None:
    config = read_overrides(ImageSettings, [f"sandbox.workers={CORES}", *sys.argv[1:]]).sandbox
    table = Table("Kind", "Tests a program", "Sandbox", "Container", "Plain", "x container", "x plain")
    with Pool(config) as pool:
        python = plain_python(pool.runtime.image or "/no image")
        print(f"{pool.description}\nPlain: {python}. Tests a second on {CORES} cores:")
        for kind, tests in itertools.product(KINDS, [1, 3]):
            program, suite, script = workload(kind, tests)
            ways = [
                partial(in_sandbox, pool, program, suite),
                partial(in_process, pool.runtime.python, script),
                partial(in_process, [python], script),
            ]
            rounds = [[rate(way) for way in ways] for _ in range(ROUNDS)]
            rates = [statistics.median(of_way) for of_way in zip(*rounds, strict=True)]
            ratios = [f"{rates[0] / other:.1f}" for other in rates[1:]]
            table.add_row(kind, str(tests), *(f"{value:.0f}" for value in rates), *ratios)
    Console(width=110).print(table)


if __name__ == "__main__":
    main()
