"""A step's rollouts, seen from one rank as a table of metrics over all ranks."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from megarl import user_code
from megarl.algorithms.metrics import METRICS, Entry
from megarl.errors import UserError
from megarl.records import Group, Sample


class Peers(Protocol):
    def gather[T](self, message: T) -> list[T]: ...

    def broadcast[T](self, message: T) -> T: ...


# Adds a per-token quantity, by its name, to the samples that lack it. A collective.
type Scorer = Callable[[Sequence[Sample], str], None]


@dataclass
class _Columns:
    rows: np.ndarray  # of this rank's entries
    group_of_row: np.ndarray  # groups numbered from 0
    values: dict[str, np.ndarray]


class Batch:
    """Has a row for each rollout with a reward, ordered by draw and sample whichever rank holds it.

    A metric is computed when first read, which is a collective and may run a model. So every rank must read
    the same metrics in the same order.
    """

    def __init__(self, peers: Peers, scorer: Scorer, version: int, max_new_tokens: int) -> None:
        self.peers, self._scorer = peers, scorer
        self.version: int = version
        self.max_new_tokens = max_new_tokens
        self.groups: list[Group] = []  # this rank's
        self.entries: list[Entry] = []  # this rank's
        self._table = _Columns(np.zeros(0, int), np.zeros(0, int), {})

    def extend(self, groups: Sequence[Group]) -> None:
        self.groups += groups
        for group in groups:
            for index, rollout in enumerate(group.rollouts):
                if rollout.reward is not None:
                    sample = Sample.of(
                        group.draw,
                        rollout.completion_ids,
                        rollout.inserted,
                        sampler_logprobs=rollout.logprobs,
                    )
                    if (stale := np.less(rollout.versions, self.version)).any():
                        sample.per_token["stale"] = stale
                    self.entries.append(Entry(group.draw, index, rollout, sample))
        own_keys = [entry.key for entry in self.entries]
        keys = sorted(key for part in self.peers.gather(own_keys) for key in part)
        row_of = {key: row for row, key in enumerate(keys)}
        draws = np.array([draw for draw, _ in keys], int)
        rows = np.array([row_of[key] for key in own_keys], int)
        self._table = _Columns(rows, np.unique(draws, return_inverse=True)[1], {"group": draws})

    def __len__(self) -> int:
        return len(self._table.group_of_row)

    def __getitem__(self, name: str) -> np.ndarray:
        values = self._table.values
        if name not in values:
            if name not in METRICS:
                raise UserError(f"There is no metric {name!r}. There are: group, {', '.join(METRICS)}.")
            values[name] = METRICS[name](self)
        return values[name].copy()  # users' functions may write to it

    def own(self, mask: np.ndarray) -> list[tuple[int, Entry]]:
        """This rank's entries among the rows in `mask`, with their rows."""
        return [(row, entry) for row, entry in zip(self._table.rows, self.entries, strict=True) if mask[row]]

    def score(self, *quantities: str, mask: np.ndarray | None = None) -> None:
        entries = self.entries if mask is None else [entry for _, entry in self.own(mask)]
        for quantity in quantities:
            self._scorer([entry.sample for entry in entries], quantity)

    def column(self, value_of: Callable[[Entry], Any], mask: np.ndarray | None = None) -> np.ndarray:
        """A number for each row, from the rank that holds it. Rows outside `mask` get 0."""
        own = self.own(np.ones(len(self), bool) if mask is None else mask)
        column = np.zeros(len(self))
        for rows, values in self.peers.gather(
            ([int(row) for row, _ in own], [float(value_of(e)) for _, e in own])
        ):
            column[rows] = values
        return column

    def group_sum(self, values: np.ndarray) -> np.ndarray:
        """For each row, the sum over its group. The other `group_` methods are alike."""
        return np.bincount(self._table.group_of_row, values)[self._table.group_of_row].astype(float)

    def group_size(self) -> np.ndarray:
        return self.group_sum(np.ones(len(self)))

    def group_mean(self, values: np.ndarray) -> np.ndarray:
        return self.group_sum(values) / self.group_size()

    def group_max(self, values: np.ndarray) -> np.ndarray:
        highest = np.full(len(self), -np.inf)
        np.maximum.at(highest, self._table.group_of_row, values)
        return highest[self._table.group_of_row]

    def group_rank(self, values: np.ndarray) -> np.ndarray:
        """0 for the highest in its group. Of equals, the earlier sample comes first."""
        groups = self._table.group_of_row
        ranks = np.empty(len(self), int)
        ranks[np.lexsort((-values, groups))] = np.arange(len(self)) - np.searchsorted(groups, groups)
        return ranks

    def is_flat(self, rewards: np.ndarray) -> np.ndarray:
        return self.group_max(rewards) + self.group_max(-rewards) <= 1e-6

    def call_user(self, name: str, *arguments: Any) -> np.ndarray:
        """A value per row from a user's function. Rank 0's result counts, in case the function is random."""
        if not len(self):
            return np.zeros(0)
        result = user_code.call(name, *arguments, self)
        try:
            values = np.asarray(result, float)
        except (TypeError, ValueError):
            values = np.array(np.nan)
        if values.shape != (len(self),) or not np.isfinite(values).all():
            raise UserError(
                f"{name} must return {len(self)} finite values, one per rollout, not {result!r:.200}."
            )
        return self.peers.broadcast(values)
