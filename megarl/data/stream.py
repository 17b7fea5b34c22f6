"""The order in which tasks are asked, and their seeds. Neither depends on the rank or on timing."""

import math
import random
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from megarl.errors import UserError
from megarl.records import Draw, Task


class Pool(NamedTuple):
    """Rows that are gone through together."""

    numbers: np.ndarray
    weight: float = 1


class Mix(NamedTuple):
    pools: list[Pool]
    task: Callable[[int], Task | None]  # by row number. None for a row that turns out to be of no use


class TaskStream:
    """Goes through each pool endlessly, in a new order each time. Its state is `drawn` and `retired`."""

    def __init__(self, mix: Mix, seed: int) -> None:
        self._mix = mix
        self._seed = seed
        self._orders: dict[int, tuple[int, np.ndarray]] = {}  # for each pool, its latest epoch and order
        self._live: int | None = None  # a row that was last known to be usable and not retired
        self.drawn = 0
        self.retired: set[int] = set()  # by row number

    @property
    def is_exhausted(self) -> bool:
        if self._live is None or self._live in self.retired:
            rows = (int(row) for pool in self._mix.pools for row in pool.numbers)
            self._live = next((row for row in rows if row not in self.retired and self._mix.task(row)), None)
        return self._live is None

    def take(self, count: int) -> list[Draw]:
        assert not self.is_exhausted
        draws: list[Draw] = []
        while len(draws) < count:
            if (row := self._row(self.drawn)) not in self.retired and (task := self._mix.task(row)):
                draws.append(Draw(self.drawn, task, _sampling_seed(self._seed, "train", self.drawn)))
            self.drawn += 1
        return draws

    def draw(self, number: int) -> Draw:
        """One that was taken before."""
        if not (task := self._mix.task(row := self._row(number))):
            raise UserError(
                f"The checkpoint was sampling row {row}, which the config now leaves out. Undo that."
            )
        return Draw(number, task, _sampling_seed(self._seed, "train", number))

    def _row(self, number: int) -> int:
        pool, turn = whose_turn([pool.weight for pool in self._mix.pools], number)
        rows = self._mix.pools[pool].numbers
        epoch, place = divmod(turn, len(rows))
        if pool not in self._orders or self._orders[pool][0] != epoch:
            generator = _generator(self._seed, f"order-{pool}" if pool else "order", epoch)
            self._orders[pool] = epoch, rows[generator.sample(range(len(rows)), len(rows))]
        return int(self._orders[pool][1][place])


def whose_turn(weights: Sequence[float], number: int) -> tuple[int, int]:
    """A draw's pool, and how many draws that had before. Turn k comes at the time (k + 1/2) / weight."""
    if len(weights) == 1:
        return 0, number
    rates, half = list(map(Fraction, weights)), Fraction(1, 2)
    # Jump to a time by which at most `number` turns have passed, and go through the few that remain.
    time = max(number - len(rates), 0) / sum(rates, Fraction())
    turns = [math.floor(time * rate + half) for rate in rates]
    while True:
        pool = min(range(len(rates)), key=lambda each: (turns[each] + half) / rates[each])
        if sum(turns) == number:
            return pool, turns[pool]
        turns[pool] += 1


def evaluation_draws(tasks: Sequence[Task], seed: int) -> list[Draw]:
    """Each task once, with the same seeds every time, so that two evaluations differ only by the weights."""
    return [Draw(number, task, _sampling_seed(seed, "eval", number)) for number, task in enumerate(tasks)]


def _generator(seed: int, purpose: str, number: int) -> random.Random:
    return random.Random(f"{seed}/{purpose}/{number}")


def _sampling_seed(seed: int, purpose: str, number: int) -> int:
    # 62 bits leave room to add the sample's index within a signed 64-bit integer.
    return _generator(seed, purpose, number).getrandbits(62)
