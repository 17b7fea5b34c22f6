"""Kills a run at seeded moments, and checks that it ends as one that was left alone does.

    python -m tools.kill_and_resume [--moments 20] [--seed 0] [KEY=VALUE...]

The run trains a tiny model on two ranks, with an algorithm that has every kind of state. Weights, metrics,
evaluations and rollouts must be equal bit for bit, apart from timings.
"""

import argparse
import json
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil
import yaml

from megarl.tracking.ledger import repeats
from tests import tiny

TESTS = Path(tiny.__file__).parent
STEPS_PER_MOMENT = 3


def write_config(folder: Path, steps: int) -> Path:
    rows = [{"prompt": prompt} for prompt in ("a bad", "cafe", "egg", "d", "had a bed", "beef")]
    data = str(tiny.write_rows(folder / "rows.jsonl", rows))
    settings = {
        "model": {"path": str(tiny.save_model(folder / "model", "llama"))},
        "data": {"train": data, "eval": data},
        "rewards": [{"type": "python", "function": f"{TESTS}/users_parts.py:share_of_a"}],
        "algorithm": {"name": "ppo", "kl_coef": 0.1, "kl_target": 0.01, "reward_scale": "running"},
        "rollout": {"prompts_per_step": 4, "samples_per_prompt": 4, "max_new_tokens": 8},
        "eval": {"every": 4},
        "parallel": {"data": 2},
        "optimizer": {"lr": 1e-3, "warmup_steps": 2, "decay": "cosine"},
        "run": {"steps": steps, "save_every": 2, "dump_rollouts": True},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(settings))
    return folder / "config.yaml"


def outcome(run: Path) -> dict[str, Any]:
    """All of a finished run that must not depend on its interruptions."""
    files = [*run.glob("final/*"), *run.glob("rollouts/*"), *run.glob("eval-samples/*")]
    result: dict[str, Any] = {str(path.relative_to(run)): path.read_bytes() for path in files}
    for name in ("metrics.jsonl", "eval.jsonl", "samples.jsonl"):
        records = map(json.loads, (run / name).read_text().splitlines())
        result[name] = [{k: v for k, v in line.items() if repeats(k)} for line in records]
    return result


def moments(run: Path, count: int, seed: int) -> Iterator[tuple[str, Callable[[], bool], float]]:
    """Each is a name, a sign to wait for, and the seconds to wait after it."""
    generator = random.Random(seed)

    def has_passed(step: int) -> bool:
        with suppress(FileNotFoundError):
            return (run / "metrics.jsonl").read_text().count("\n") >= step
        return False

    for number in range(count - 1):
        step = number * STEPS_PER_MOMENT + generator.randint(1, STEPS_PER_MOMENT)
        if number % 6 == 5:
            yield "the start", lambda: True, generator.uniform(0, 15)
        elif number % 2:
            step += step % 2
            begun = [run / "checkpoints" / f"step-{step:06d}{suffix}" for suffix in (".partial", "")]
            delay = generator.uniform(0, 0.2)
            yield f"the save of step {step} began", lambda begun=begun: any(map(Path.exists, begun)), delay
        else:
            yield f"step {step}", lambda step=step: has_passed(step), generator.uniform(0, 0.2)
    yield "the final export began", lambda: any(run.glob("final*")), 0


def kill_when(command: list[str], sign: Callable[[], bool], delay: float) -> None:
    process, deadline = psutil.Popen(command, stdout=subprocess.DEVNULL), time.monotonic() + 600
    family: list[psutil.Process] = []
    try:
        while not sign():
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"The run ended or hung before its moment, with status {process.returncode}.")
            time.sleep(0.001)
        time.sleep(delay)
    finally:
        with suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        process.wait()
        psutil.wait_procs(family, timeout=2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--moments", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    with TemporaryDirectory() as scratch:
        config = write_config(Path(scratch), (options.moments + 1) * STEPS_PER_MOMENT)
        alone, killed = Path(scratch, "alone"), Path(scratch, "killed")
        train = [sys.executable, "-m", "megarl", "train", str(config), *options.overrides]
        subprocess.run([*train, f"run.dir={alone}"], check=True, stdout=subprocess.DEVNULL)
        for name, sign, delay in moments(killed, options.moments, options.seed):
            kill_when([*train, f"run.dir={killed}"], sign, delay)
            left = sorted(path.name for path in (*killed.glob("checkpoints/*"), *killed.glob("final*")))
            print(
                f"Killed {delay:.2f} s after {name}. It left: {', '.join(left) or 'no checkpoint'}",
                flush=True,
            )
        subprocess.run([*train, f"run.dir={killed}"], check=True, stdout=subprocess.DEVNULL)
        expected, actual = outcome(alone), outcome(killed)
    if differing := sorted(name for name in expected | actual if expected.get(name) != actual.get(name)):
        sys.exit(f"These differ from the run that was left alone: {', '.join(differing)}")
    print(f"All {len(expected)} files equal those of the run that was left alone.")


if __name__ == "__main__":
    main()
