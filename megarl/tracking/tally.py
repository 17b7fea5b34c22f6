"""Metrics as sums and counts, which merge exactly however the work was split."""

import time
from collections.abc import Sequence
from typing import Any, SupportsFloat


class Tally:
    """One rank's share of a step's metrics. Values may be tensors, which are not read until `settled`."""

    def __init__(self) -> None:
        self._sums: dict[str, Any] = {}
        self._counts: dict[str, Any] = {}
        self._peaks: dict[str, float] = {}
        self._phase_ends: list[tuple[str, float]] = []
        self._start = time.perf_counter()

    def add(self, name: str, value: SupportsFloat) -> None:
        self._sums[name] = self._sums.get(name, 0) + value

    def average(self, name: str, total: SupportsFloat, count: SupportsFloat = 1) -> None:
        self.add(name, total)
        self._counts[name] = self._counts.get(name, 0) + count

    def peak(self, name: str, value: float) -> None:
        self._peaks[name] = max(self._peaks.get(name, value), value)

    def end_phase(self, name: str) -> None:
        """Every rank must go through the same phases. One that recurs is summed."""
        self._phase_ends.append((name, time.perf_counter() - self._start))

    def settled(self) -> "Tally":
        """Reads the tensors, so that the tally can be sent to another rank."""
        self._sums = {
            name: value if isinstance(value, int) else float(value) for name, value in self._sums.items()
        }
        self._counts = {name: int(count) for name, count in self._counts.items()}
        return self

    @staticmethod
    def merge(tallies: Sequence["Tally"]) -> dict[str, float]:
        """A phase ends when its slowest rank is done, so the phases' times add up to `time/step`."""
        merged = Tally()
        for tally in tallies:
            for name, value in tally._sums.items():
                merged.add(name, value)
            for name, count in tally._counts.items():
                merged.average(name, 0, count)
            for name, value in tally._peaks.items():
                merged.peak(name, value)
        start = 0.0
        for ends in zip(*(tally._phase_ends for tally in tallies), strict=True):
            name, end = max(ends)
            merged.add(f"time/{name}", end - start)
            start = end
        means = {name: merged._sums[name] / max(count, 1) for name, count in merged._counts.items()}
        return dict(sorted((merged._sums | means | merged._peaks | {"time/step": start}).items()))
