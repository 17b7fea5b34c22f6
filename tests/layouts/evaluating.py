"""Evaluation on the real loop, and without a trainer. These run as the scenarios of scenarios.py do."""

import json
import sys
from contextlib import suppress
from itertools import count
from unittest.mock import patch

from rich.console import Console

from megarl import loop
from megarl.commands.evaluate import without_trainer
from megarl.evaluation.standalone import start_evaluator
from megarl.runtime.pulse import PULSE, Stop, StoppedError
from megarl.runtime.run_folder import RunFolder
from megarl.tracking.ledger import repeats
from megarl.tracking.recorder import Recorder
from megarl.tracking.terminal import Terminal
from tests import tiny
from tests.layouts.algorithms import PARTS
from tests.layouts.rig import forget_world
from tests.layouts.scenarios import started


def _stop_inside_evaluation(job, step):
    evaluate, ticks = job.evaluator.evaluate, count()

    def tick():
        if next(ticks) == 3 and job.world.rank == 0:
            PULSE.stop = Stop("the test")

    def interrupted(version):
        with patch.object(PULSE, "tick", tick if version == step else PULSE.tick):
            return evaluate(version)

    job.evaluator.evaluate = interrupted


def _files(folder):
    files = {str(path.relative_to(folder.path)): path.read_text() for path in folder.path.glob("*/*.jsonl")}
    for name in ("metrics.jsonl", "eval.jsonl"):
        files[name] = [{k: v for k, v in line.items() if repeats(k)} for line in folder.read(name)]
    return files


def evaluating(placement, models, model, layout):
    """Three steps with carried rollouts: never evaluated, evaluated, and stopped in an evaluation."""
    root = models.parent / f"evaluating-{placement.size}"
    rows = {
        "mixed": [{"prompt": prompt, "data_source": len(prompt)} for prompt in ("a", "bed", "egg")],
        "plain": [{"prompt": "had a bad"}],
    }
    (own := root / f"rank-{placement.rank}").mkdir(parents=True)
    files = [str(tiny.write_rows(own / f"{name}.jsonl", rows[name])) for name in rows]
    rollout = {"engine": "transformers", "samples_per_prompt": 2, "max_new_tokens": 12, "max_staleness": 1}
    rollout |= {"pipeline": f"{PARTS}:forking_at_random"}

    def train(name, held_out=files, stop_at=None):
        folder = RunFolder(root / name)
        with started(
            *(placement, models, model, layout, "count_of_a", rollout),
            checkpoint=next(reversed(folder.checkpoints()), None),
            data={"train": str(models / "prompts.jsonl"), "eval": held_out},
            eval={"every": 2, "samples_per_prompt": 3, "temperature": 2, "max_new_tokens": 20},
            run={"dir": folder.path, "steps": 3, "dump_rollouts": True},
        ) as job:
            if placement.rank == 0:
                folder.path.mkdir(exist_ok=True)
                folder.begin(job.config, job.learner.version)
            if stop_at:
                _stop_inside_evaluation(job, stop_at)
            terminal = Terminal(Console(quiet=True), sys.stderr)
            with suppress(StoppedError):
                loop.train(
                    job, Recorder(job.config.run, job.world, terminal, None if placement.rank else folder)
                )
            PULSE.stop = None
            return job.config, _files(folder)

    config, evaluated = train("evaluated")
    result = {"evaluated": evaluated, "unevaluated": train("unevaluated", held_out=None)[1]}
    result |= {"stopped": train("stopped", stop_at=2)[1], "resumed": train("stopped")[1]}
    forget_world()
    with start_evaluator(without_trainer(config), placement, print) as (evaluator, _):
        alone = evaluator.evaluate(version=0)
    return result | {"alone": [json.loads(line) for line in "".join(alone.samples).splitlines()]}
