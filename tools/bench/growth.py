"""The time and peak memory of each command, on an input and on ten times as much.

    python -m tools.bench.growth [CASE ...]

The model is tiny, so that megarl's own work shows. `endurance` follows the memory over 300 steps.
"""

import csv
import json
import random
import sys
from collections.abc import Callable, Iterable
from functools import partial
from multiprocessing import Process
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tools.bench import shapes
from tools.bench.commands import Cost, read_steps, run_module

WORDS = ["a", "bad", "bed", "cafe", "egg", "fed", "had", "head", "hedge", "badge"]
NOISE = {"type": "python", "function": f"{shapes.__file__}:noise"}


def apart(work: Callable[[], object]) -> None:
    """A child's peak memory starts from its parent's, which must therefore stay small."""
    (process := Process(target=work)).start()
    process.join()


def save_model(folder: Path) -> None:
    from tests import tiny

    tiny.transformers.logging.disable_progress_bar()
    tiny.save_model(folder / "model", "qwen3", max_position_embeddings=8192)


def save_rows(path: Path, count: int, tests: int = 0) -> None:
    generator = random.Random(0)
    texts = [" ".join(generator.choices(WORDS, k=generator.randint(20, 80))) for _ in range(997)]

    def row(number: int) -> dict[str, Any]:
        question = {"question": f"{number} {texts[number % len(texts)]}"}
        if not tests:
            return question | {"answer": str(number % 977)}
        checks = [f"assert f({each}) == {each + number}" for each in range(tests)]
        return question | {"test_list": checks, "code": f"def f(x): return x + {number}"}

    rows: Iterable[dict[str, Any]] = map(row, range(count))
    if path.suffix == ".parquet":
        import pyarrow.parquet

        return pyarrow.parquet.write_table(pyarrow.Table.from_pylist(list(rows)), path)
    with path.open("w") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerows([row(0).keys(), *(each.values() for each in rows)])
        else:
            file.writelines(json.dumps(each) + "\n" for each in rows)


def megarl(command: str, folder: Path, data: Path, *overrides: str) -> Cost:
    config = {
        "model": {"path": str(folder / "model"), "dtype": "float32"},
        "data": {"eval" if command == "eval" else "train": str(data)},
        "rollout": {"max_new_tokens": 32, "ignore_eos": True},
        "run": {"dir": str(data.parent / "run"), "steps": 2},
    }
    (path := data.parent / "config.yaml").write_text(json.dumps(config))
    return run_module("megarl", command, path, *overrides)


def rows_of(work: Path, count: int, tests: int = 0, suffix: str = ".jsonl") -> Path:
    apart(partial(save_rows, path := work / f"rows{suffix}", count, tests))
    return path


def step(folder: Path, work: Path, *overrides: str) -> Cost:
    cost = megarl("train", folder, rows_of(work, 200), f"rewards={json.dumps([NOISE])}", *overrides)
    return cost._replace(seconds=read_steps(work / "run")[-1]["time/step"])


def report(work: Path, steps: int) -> Cost:
    stored = Path(__file__).parents[2] / "tests/stored/version-2/run"
    (work / "config.yaml").write_bytes((stored / "config.yaml").read_bytes())
    names = read_steps(stored)[0]
    lines = ({name: random.random() for name in names} | {"step": number + 1} for number in range(steps))
    (work / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return run_module("megarl", "report", work)


def check(suffix: str, folder: Path, work: Path, times: int) -> Cost:
    return megarl("check", folder, rows_of(work, 100_000 * times, suffix=suffix))


CASES: dict[str, Callable[[Path, Path, int], Cost]] = {
    "step/64-rollouts": lambda folder, work, times: step(
        folder, work, f"rollout.prompts_per_step={8 * times}"
    ),
    "step/64-tokens": lambda folder, work, times: step(folder, work, f"rollout.max_new_tokens={64 * times}"),
    "eval/50-rows": lambda folder, work, times: megarl("eval", folder, rows_of(work, 50 * times)),
    **{f"check/100000-rows{suffix}": partial(check, suffix) for suffix in (".jsonl", ".csv", ".parquet")},
    "grade/200-rows": lambda _, work, times: run_module(
        "megarl", "grade", rows_of(work, 200 * times, tests=3), "--reference"
    ),
    "grade/50-tests": lambda _, work, times: run_module(
        "megarl", "grade", rows_of(work, 20, tests=50 * times), "--reference"
    ),
    "report/2000-steps": lambda _, work, times: report(work, 2000 * times),
}


def endurance(folder: Path) -> str:
    with TemporaryDirectory() as work:
        rewards = f"rewards={json.dumps([{'type': 'code'}, NOISE])}"
        sizes = "rollout.prompts_per_step=2", "rollout.max_new_tokens=8", "run.steps=300", "run.save_every=25"
        megarl("train", folder, rows_of(Path(work), 1000, tests=2), rewards, *sizes)
        steps = read_steps(Path(work, "run"))
    return ", ".join(f"{steps[n - 1]['memory/peak_gb']:.3f} GB at step {n}" for n in (10, 60, 140, 220, 290))


def main(wanted: list[str]) -> None:
    with TemporaryDirectory() as name:
        apart(partial(save_model, folder := Path(name)))
        for case, measure in CASES.items():
            if wanted and not case.startswith(tuple(wanted)):
                continue
            costs = []
            for times in (1, 10):
                with TemporaryDirectory() as work:
                    costs.append(measure(folder, Path(work), times))
            print(f"{case:<27}", " -> ".join(f"{s:.1f} s, {gb:.2f} GB" for s, gb in costs), flush=True)
        if not wanted or "endurance" in wanted:
            print(f"{'endurance':<27}", endurance(folder))


if __name__ == "__main__":
    main(sys.argv[1:])
