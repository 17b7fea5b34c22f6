"""Axes, and numbers as people read them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median
from typing import Self

_SMALLEST = 1e-300
_SPIKE = 30  # a peak this many times the median would flatten the rest of a linear chart


def number(value: float, unit: str = "") -> str:
    """Three digits. The unit "%" takes a share."""
    if unit == "%":
        return number(100 * value) + "%"
    rounded = float(f"{value:.3g}")
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if size <= abs(rounded) < 1000 * size:
            return f"{rounded / size:g}{suffix}"
    return f"{rounded + 0:g}".replace("e-0", "e-")


def duration(seconds: float) -> str:
    for (size, unit), (part, subunit) in pairwise(((86400, "d"), (3600, "h"), (60, "min"), (1, "s"))):
        if seconds >= size:
            whole, rest = divmod(round(seconds / part), size // part)
            return f"{whole} {unit} {rest} {subunit}"
    return f"{number(seconds)} s"


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    ticks: Sequence[float]
    is_log: bool = False

    @classmethod
    def of_steps(cls, first: int, last: int, margin: float) -> Self:
        gap = int(_round_up(max((last - first) / 5, 1)))
        margin = margin if last > first else 1
        return cls(first - margin, last + margin, range(math.ceil(first / gap) * gap, last + 1, gap))

    @classmethod
    def from_zero(cls, values: Sequence[float]) -> Self:
        low, high = min(0, *values), max(0, *values)
        if high - low < _SMALLEST:
            low, high = 0, 1
        gap = _round_up((high - low) / 5)
        # The slack keeps a rounding error from adding a tick.
        places = range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)
        return cls(places[0] * gap, places[-1] * gap, [place * gap for place in places])

    @classmethod
    def fitting(cls, values: Sequence[float]) -> Self:
        if min(values) < _SMALLEST or max(values) < _SPIKE * median(values):
            return cls.from_zero(values)
        low, high = math.floor(math.log10(min(values))), math.ceil(math.log10(max(values)))
        powers = range(low, high + 1, math.ceil((high - low) / 5))
        return cls(low, high, [10.0**power for power in powers], is_log=True)

    def percent(self, value: float) -> float:
        """How far along the axis."""
        return round(
            100 * ((math.log10(value) if self.is_log else value) - self.low) / (self.high - self.low), 1
        )


def _round_up(gap: float) -> float:
    power = 10.0 ** math.floor(math.log10(gap))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= gap * (1 - 1e-9))
