"""The geometry of charts: SVG paths in a 100 by 100 box with y upwards, which the page stretches."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from megarl.tracking.report.log import Log, Point
from megarl.tracking.report.scales import Scale, number

COLOURS = ("blue", "orange", "teal", "purple", "pink", "yellow", "brown", "grey")
_FEW_POINTS = 40  # up to here, points get dots and bars get gaps


@dataclass
class Series:
    label: str
    colour: str
    paths: dict[str, str]  # by the class that styles each
    readings: list[str]  # what hovering shows, for each span


@dataclass
class Chart:
    title: str
    unit: str
    x: Scale
    y: Scale
    spans: list[tuple[int, int]]
    series: list[Series]
    notes: Sequence[str] = ()

    @property
    def has_legend(self) -> bool:
        return [series.label for series in self.series] != [self.title]

    @property
    def hover(self) -> list[list[float | str]]:
        """For each span: its place, its name, and each series' reading."""
        return [
            [
                self.x.percent((first + last) / 2),
                f"step {first}" if first == last else f"steps {first} to {last}",
                *(series.readings[place] for series in self.series),
            ]
            for place, (first, last) in enumerate(self.spans)
        ]


def line_chart(log: Log, title: str, unit: str, names: Mapping[str, str]) -> Chart:
    """`names` gives each line's metric by its label."""
    lines = {label: log.points(name) for label, name in names.items()}
    x = Scale.of_steps(log.steps[0], log.steps[-1], margin=0)
    y = Scale.fitting([value for line in lines.values() for point in line if point for value in point] or [0])
    places = [x.percent((first + last) / 2) for first, last in log.spans]
    series = [
        Series(label, colour, _line_paths(places, line, y), [_reading(point, unit) for point in line])
        for (label, line), colour in zip(lines.items(), COLOURS, strict=False)
    ]
    nulls = sum(map(log.nulls, names.values()))
    notes = {
        "95% interval": any(f"{name}/low" in log.names for name in names.values()),
        "log scale": y.is_log,
        f"{nulls} not finite": nulls,
    }
    return Chart(title, unit, x, y, log.spans, series, [note for note, holds in notes.items() if holds])


def bar_chart(log: Log, title: str, unit: str, layers: Sequence[tuple[str, str, str]]) -> Chart:
    """Stacks the layers, each a label, a colour and a metric."""
    heights = [log.per_step(name) for _, _, name in layers]
    x = Scale.of_steps(log.steps[0], log.steps[-1], margin=0.5)
    y = Scale.from_zero([sum(bar) for bar in zip(*heights, strict=True)])
    overhang = 0.4 if len(log.spans) <= _FEW_POINTS else 0.5
    sides = [(x.percent(first - overhang), x.percent(last + overhang)) for first, last in log.spans]
    series, floors = [], [0.0] * len(sides)
    for (label, colour, _), layer in zip(layers, heights, strict=True):
        tops = [floor + height for floor, height in zip(floors, layer, strict=True)]
        bars = "".join(
            f"M{left} {y.percent(floor)}H{right}V{y.percent(top)}H{left}z"
            for (left, right), floor, top in zip(sides, floors, tops, strict=True)
            if top > floor
        )
        series.append(Series(label, colour, {"bars": bars}, [number(height) for height in layer]))
        floors = tops
    return Chart(title, unit, x, y, log.spans, series)


def _line_paths(places: Sequence[float], points: Sequence[Point | None], y: Scale) -> dict[str, str]:
    paths = {"band": "", "line": "", "dots": ""}
    for _, stretch in groupby(zip(places, points, strict=True), lambda pair: pair[1] is None):
        known = [(place, Point(*map(y.percent, point))) for place, point in stretch if point]
        means = [(place, point.mean) for place, point in known]
        if any(point.low < point.high for _, point in known):
            highs = [(place, point.high) for place, point in known]
            paths["band"] += _through(highs + [(place, point.low) for place, point in reversed(known)]) + "z"
        if len(known) > 1:
            paths["line"] += _through(means)
        if len(known) == 1 or len(points) <= _FEW_POINTS:
            paths["dots"] += "".join(_through([mean]) + "h0" for mean in means)
    return paths


def _through(corners: Iterable[tuple[float, float]]) -> str:
    return "M" + " ".join(f"{x:g} {y:g}" for x, y in corners)


def _reading(point: Point | None, unit: str) -> str:
    if not point:
        return "none"
    mean, low, high = (number(value, unit) for value in point)
    return mean if low == high else f"{mean} ({low} to {high})"
