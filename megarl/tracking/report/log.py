"""A file of metrics, thinned to what a chart can show."""

import math
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

MOST_POINTS = 200
_LARGEST = 1e300  # leaves room to sum values, and to round an axis up


class Point(NamedTuple):
    """Some neighbouring steps. Their extremes are kept, so that thinning hides no spike."""

    mean: float
    low: float
    high: float


class Log:
    def __init__(self, records: Sequence[dict[str, Any]]) -> None:
        self._records = records
        self.names = sorted(set().union(*records) - {"step", "timestamp"})
        self.steps: list[int] = [record["step"] for record in records]
        size = math.ceil(len(records) / MOST_POINTS) or 1
        self._chunks = [records[start : start + size] for start in range(0, len(records), size)]
        self.spans: list[tuple[int, int]] = [(chunk[0]["step"], chunk[-1]["step"]) for chunk in self._chunks]

    def values(self, name: str) -> list[float]:
        return _numbers(self._records, name)

    def nulls(self, name: str) -> int:
        return sum(record.get(name, 0) is None for record in self._records)

    def points(self, name: str) -> list[Point | None]:
        """One for each span. A figure that has an interval reaches to that interval's ends."""
        ends = [end for end in (f"{name}/low", f"{name}/high") if end in self.names]
        points: list[Point | None] = []
        for chunk in self._chunks:
            values = _numbers(chunk, name)
            reach = values + [value for end in ends for value in _numbers(chunk, end)]
            points.append(Point(fmean(values), min(reach), max(reach)) if values else None)
        return points

    def per_step(self, name: str) -> list[float]:
        """A mean for each span, of a count or a time that a step leaves out when it is 0."""
        return [sum(_numbers(chunk, name)) / len(chunk) for chunk in self._chunks]


def _numbers(records: Sequence[dict[str, Any]], name: str) -> list[float]:
    return [
        value
        for record in records
        if isinstance(value := record.get(name), (float, int)) and abs(value) < _LARGEST
    ]
