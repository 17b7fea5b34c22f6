"""Which metrics the page shows, and where."""

import re
from collections.abc import Iterator, Sequence
from itertools import cycle
from statistics import fmean
from typing import NamedTuple

from megarl.tracking.report.charts import COLOURS, Chart, bar_chart, line_chart
from megarl.tracking.report.log import Log
from megarl.tracking.report.scales import duration, number

MOST_OTHERS = 60

# A title, a unit, and a pattern for the metrics. Its group, if it has one, labels their lines.
type Plan = Sequence[tuple[str, str, str]]
TRAINING: Plan = (
    ("Training reward", "mean", r"reward/mean"),
    ("Completion length", "tokens", r"rollout/length"),
    ("Entropy", "nats per token", r"entropy"),
    ("Clip rate", "%", r"clip_rate"),
    ("Gradient norm", "before clipping", r"grad_norm"),
    ("Engine against trainer", "mean logprob gap", r"mismatch/logprob_abs_mean"),
    ("Dropped by filters", "%", r"filter/(.+)"),
)
HELD_OUT: Plan = (
    ("Held-out pass rate", "%", r"(pass@\d+)"),
    ("Held-out reward", "mean", r"reward/mean"),
    ("Held-out pass@1 by data set", "%", r"set/(.+)/pass@1"),
)
SPEED: Plan = (
    ("Step time", "seconds", r"time/step"),
    ("Throughput", "tokens per second", r"throughput/(tokens|generated)_per_second"),
    ("Model FLOPs utilisation", "%", r"throughput/mfu"),
    ("Peak memory", "GB", r"memory/peak_gb"),
)
PHASES = ("generate", "grade", "train", "sync")
VERDICT_COLOURS = {
    "passed": "green",
    "wrong_answer": "red",
    "runtime_error": "yellow",
    "syntax_error": "purple",
    "timeout": "blue",
    "out_of_memory": "pink",
    "output_limit": "teal",
    "no_code": "grey",
    "no_answer": "grey",
    "past_deadline": "brown",
}


class Part(NamedTuple):
    label: str
    colour: str
    total: float
    share: float


class Breakdown(NamedTuple):
    chart: Chart
    parts: list[Part]


class Headline(NamedTuple):
    label: str
    value: str
    remark: str


class Charter:
    """Charts a log, and remembers what it has not shown yet."""

    def __init__(self, log: Log) -> None:
        self._log = log
        ends = {f"{name}/{end}" for name in log.names for end in ("low", "high")}
        self.unshown = sorted(set(log.names) - ends, key=lambda name: (len(name), name))  # pass@2, pass@16

    def curves(self, plan: Plan) -> list[Chart]:
        charts = []
        for title, unit, pattern in plan:
            matches = [match for name in self.unshown if (match := re.fullmatch(pattern, name))]
            if names := {
                match[1] if match.lastindex else title: match[0] for match in matches[: len(COLOURS)]
            }:
                charts.append(line_chart(self._log, title, unit, names))
                self.unshown = [name for name in self.unshown if name not in names.values()]
        return charts

    def time(self) -> Breakdown | None:
        found = [name.removeprefix("time/") for name in self._log.names if name.startswith("time/")]
        phases = [phase for phase in dict.fromkeys([*PHASES, *found]) if phase in found and phase != "step"]
        layers = [(phase, colour, f"time/{phase}") for phase, colour in zip(phases, cycle(COLOURS))]
        return self._breakdown("Time by phase", "seconds per step", layers) if layers else None

    def verdicts(self) -> Iterator[Breakdown]:
        for reward in sorted({name.split("/")[1] for name in self.unshown if name.startswith("reward/")}):
            layers = [
                (status.replace("_", " "), colour, name)
                for status, colour in VERDICT_COLOURS.items()
                if (name := f"reward/{reward}/{status}") in self.unshown
            ]
            # A user's function has only this status, which would then look like all of its rollouts.
            if any(not name.endswith("/past_deadline") for _, _, name in layers):
                yield self._breakdown(f"Verdicts of the {reward} reward", "rollouts per step", layers)

    def others(self) -> list[Chart]:
        names, self.unshown = self.unshown[:MOST_OTHERS], self.unshown[MOST_OTHERS:]
        return [line_chart(self._log, name, "", {name: name}) for name in sorted(names)]

    def _breakdown(self, title: str, unit: str, layers: Sequence[tuple[str, str, str]]) -> Breakdown:
        totals = {name: sum(self._log.values(name)) for _, _, name in layers}
        self.unshown = [name for name in self.unshown if name not in totals]
        whole = sum(totals.values()) or 1
        parts = [Part(label, colour, totals[name], totals[name] / whole) for label, colour, name in layers]
        return Breakdown(bar_chart(self._log, title, unit, layers), parts)


def headlines(training: Log, held_out: Log) -> Iterator[Headline]:
    # Under a reward that never reaches 1, nothing passes.
    label, name, unit = (
        ("pass@1", "pass@1", "%") if any(held_out.values("pass@1")) else ("reward", "reward/mean", "")
    )
    if values := held_out.values(name):
        step = f"at step {held_out.steps[0]}"
        remark = f"from {number(values[0], unit)} {step}" if len(values) > 1 else step
        yield Headline(f"Held-out {label}", number(values[-1], unit), remark)
    if values := training.values("reward/mean"):
        tenth = len(values) // 10 or 1
        remark = f"from {number(fmean(values[:tenth]))} at first" if len(values) > 1 else "after one step"
        yield Headline("Training reward", number(fmean(values[-tenth:])), remark)
    if values := training.values("time/step"):
        yield Headline("Training time", duration(sum(values)), f"{duration(fmean(values))} per step")
    if values := training.values("tokens/total"):
        yield Headline("Tokens", number(sum(values)), "prompts included")
    if values := training.values("throughput/tokens_per_second"):
        mfu = training.values("throughput/mfu")
        yield Headline(
            "Tokens per second",
            number(fmean(values)),
            f"{number(fmean(mfu), '%')} MFU" if mfu else "mean of steps",
        )
    if values := training.values("memory/peak_gb"):
        yield Headline("Peak memory", f"{number(max(values))} GB", "highest of any step")
