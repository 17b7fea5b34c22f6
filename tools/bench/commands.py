"""Runs a module as a user would, in a process of its own."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any, NamedTuple


class Cost(NamedTuple):
    seconds: float
    peak_gb: float  # the resident memory of its largest process


def run_module(*arguments: object) -> Cost:
    with TemporaryFile("w+") as log:
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", *map(str, arguments)], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(f"{process.args} failed:\n{log.read()[-4000:]}")
    return Cost(time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9)


def read_steps(run: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
