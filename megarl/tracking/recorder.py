"""Tells the run folder and the terminal what happened."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from megarl.config.schema import RunConfig
from megarl.evaluation.evaluator import Evaluation
from megarl.records import Group
from megarl.runtime.pulse import Stop
from megarl.runtime.run_folder import EVAL_SAMPLES, RunFolder, rollout_lines
from megarl.runtime.world import World
from megarl.tracking.samples import sample_groups
from megarl.tracking.terminal import Terminal


@dataclass
class Recorder:
    """Every rank calls every method."""

    config: RunConfig
    world: World
    terminal: Terminal
    folder: RunFolder | None  # on rank 0 only

    def step(self, number: int, metrics: Mapping[str, float], groups: Sequence[Group]) -> None:
        if self.config.dump_rollouts:
            by_rank = self.world.gather_on_first(
                [(group.draw.number, rollout_lines(group)) for group in groups]
            )
            if self.folder:
                numbered = sorted(entry for of_rank in by_rank for entry in of_rank)
                self.folder.write_rollouts(number, [lines for _, lines in numbered])
        samples = sample_groups(groups, self.config.sample_groups, self.world)
        if self.folder:
            self.folder.append_lines("samples.jsonl", [{"step": number, **sample} for sample in samples])
            self.folder.append("metrics.jsonl", {"step": number, **metrics, "timestamp": time.time()})
        self.terminal.show_step(number, self.config.steps, metrics)
        if missing := metrics.get("refill/missing_groups"):
            self.terminal.say(
                f"  Still {missing} groups short after {metrics['refill/rounds']} rounds of refilling, so "
                "the step trained on the rest. Raise algorithm.refill_rounds, or use tasks that pass."
            )
        elif not metrics["rollout/kept"]:
            self.terminal.say("  No rollout was kept, so this step had nothing to train on.")
        if unrewarded := metrics["rollout/unrewarded"]:
            self.terminal.say(
                f"  {unrewarded} rollouts were left out: a reward passed its deadline, or none applied"
            )
        if skipped := metrics["updates/skipped"]:
            self.terminal.say(f"  {skipped} of its updates were skipped: the gradient was not finite")

    def history(self, name: str) -> list[float | None]:
        records = self.folder.read("metrics.jsonl") if self.folder else []
        return self.world.broadcast([record.get(name) for record in records])

    def has_evaluated(self, step: int) -> bool:
        return self.world.broadcast(any(record["step"] == step for record in self._evaluations()))

    def evaluation(self, step: int, evaluation: Evaluation) -> None:
        if self.folder:  # the record comes last, since it says that the evaluation is done
            self.folder.write_rollouts(step, evaluation.samples, EVAL_SAMPLES)
            self.folder.append("eval.jsonl", {"step": step, **evaluation.metrics, "timestamp": time.time()})
        name, value = _headline(evaluation.metrics)
        if step == 0:
            self.terminal.say(f"Held-out {name} before training: {value:.3f}")
        elif step < self.config.steps:
            self.terminal.say(f"Held-out {name} after step {step}: {value:.3f}")
        if len(evaluation.sets) > 1:
            self.terminal.show_evaluation(evaluation.sets)

    def stop(self, stop: Stop, saved_step: int) -> None:
        saved = f"Step {saved_step} is saved, and the same command resumes."
        self.terminal.say(f"Stopped by {stop.reason}. {saved if saved_step else 'No step had finished.'}")

    def finish(self) -> None:
        if evaluations := self._evaluations():
            (name, before), (_, after) = _headline(evaluations[0]), _headline(evaluations[-1])
            self.terminal.say(f"Held-out {name}: {before:.3f} before, {after:.3f} after")
        if self.folder:
            self.terminal.say(f"The trained model is in {self.folder.final}")

    def _evaluations(self) -> list[dict[str, float]]:
        return self.folder.read("eval.jsonl") if self.folder else []


def _headline(metrics: Mapping[str, float]) -> tuple[str, float]:
    for name in ("code", "math"):
        prefix = f"reward/{name}/"
        counts = {key.removeprefix(prefix): value for key, value in metrics.items() if key.startswith(prefix)}
        if counts.pop("mean", None) is not None:
            return "pass rate" if name == "code" else "accuracy", counts.get("passed", 0) / sum(
                counts.values()
            )
    return "reward", metrics["reward/mean"]
