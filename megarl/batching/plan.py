"""Decides which replica runs which samples, in which micro-batch.

The plan is a pure function of the summaries, so every rank derives the same one. It holds that:
- each sample is in exactly one micro-batch;
- a micro-batch is within the token budget, unless it is one sequence that is longer;
- a group is split, and its prompt repeated, only where it is over the budget, or where it is past what is
  enough for the device and the repeat costs little;
- every replica has at least one micro-batch, which may be empty;
- interleaved stages get two or more whole rounds of micro-batches;
- replicas that share experts get equally many.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from megarl.batching.prefixes import prefix_order
from megarl.config.parallel import ParallelConfig
from megarl.records import Sample

type Plan = list[list[list[int]]]  # replica -> micro-batch -> indices of summaries

_CHEAP_REPEAT = 0.05  # of a tree's tokens


class Summary(NamedTuple):
    """What every rank learns of every sample."""

    group: int
    inputs: int  # tokens that must be run
    shared: int  # leading inputs in common with the summary before it, 0 at the start of a group
    trained: int  # tokens that carry loss


@dataclass(frozen=True)
class Flops:
    """The model's forward cost for one of each."""

    token: int
    attended_pair: int
    head_row: int

    def of_branch(self, tokens: int, depth: int) -> int:
        """For the last `tokens` of a sequence of `depth`, without the head."""
        return tokens * self.token + (tokens * depth - tokens * (tokens - 1) // 2) * self.attended_pair


@dataclass
class _Load:
    """Samples that travel together."""

    members: list[int] = field(default_factory=list)
    tokens: int = 0
    flops: int = 0


def summarise(samples: Sequence[Sample]) -> dict[int, Summary]:
    """By each sample's place, in the order of each group's prefix tree."""
    places_by_group = defaultdict(list)
    for place, sample in enumerate(samples):
        places_by_group[sample.group].append(place)
    summaries = {}
    for group, places in places_by_group.items():
        for index, shared in prefix_order([samples[place].ids[:-1] for place in places]):
            sample = samples[places[index]]
            summaries[places[index]] = Summary(
                group, len(sample.ids) - 1, shared, int(sample.loss_mask.sum())
            )
    return summaries


def plan_step(
    summaries: Sequence[Summary],
    flops: Flops,
    replicas: int,
    layout: ParallelConfig,
    enough: float = math.inf,
) -> Plan:
    """Beyond `enough` tokens, a micro-batch would take more memory and be no faster."""
    budget, multiple = layout.micro_batch_tokens, layout.pipeline if layout.interleave > 1 else 1
    # With only one round, Megatron's interleaved stages deadlock in telling each other their shapes.
    fewest = 2 * layout.pipeline if layout.interleave > 1 else 1

    def allowed(counts: list[int]) -> list[int]:
        counts = [max(counts)] * replicas if layout.expert > 1 else counts
        return [math.ceil(max(count, fewest) / multiple) * multiple for count in counts]

    trees = _trees(summaries, flops, budget, enough)
    shares = _balance(sorted(trees, key=lambda tree: -tree.flops), replicas)
    # As few as the budget allows, but enough to keep each pipeline stage busy.
    size = min(budget, enough)
    aims = [max(math.ceil(sum(tree.tokens for tree in share) / size), layout.pipeline) for share in shares]
    plan = [_micro_batches(share, count, budget) for share, count in zip(shares, allowed(aims), strict=True)]
    counts = allowed([len(batches) for batches in plan])
    return [
        batches + [[] for _ in range(count - len(batches))]
        for batches, count in zip(plan, counts, strict=True)
    ]


def _trees(summaries: Sequence[Summary], flops: Flops, budget: int, enough: float) -> list[_Load]:
    trees: list[_Load] = []
    group, tree = None, _Load()
    for index, summary in enumerate(summaries):
        new = summary.inputs - summary.shared
        has_enough = tree.tokens >= enough and summary.shared <= _CHEAP_REPEAT * tree.tokens
        if summary.group != group or new > max(budget - tree.tokens, 0) or has_enough:
            trees.append(tree := _Load())
            group, new = summary.group, summary.inputs
        tree.members.append(index)
        tree.tokens += new
        tree.flops += flops.of_branch(new, summary.inputs) + min(new, summary.trained) * flops.head_row
    return trees


def _balance(trees: Iterable[_Load], replicas: int) -> list[list[_Load]]:
    """Gives each tree, from the costliest down, to the replica that has the least to do."""
    shares: list[list[_Load]] = [[] for _ in range(replicas)]
    loads = [(0, replica) for replica in range(replicas)]
    for tree in trees:
        load, replica = loads[0]
        shares[replica].append(tree)
        heapq.heapreplace(loads, (load + tree.flops, replica))
    return shares


def _micro_batches(trees: Sequence[_Load], count: int, budget: int) -> list[list[int]]:
    """Of even cost. There are fewer than `count` if the trees run out, and more if they do not fit."""
    batches = [_Load() for _ in range(count)]
    loads = [(0, index) for index in range(count)]
    for tree in trees:
        index = loads[0][1]
        if batches[index].members and batches[index].tokens + tree.tokens > budget:
            index = len(batches)
            batches.append(_Load())
        else:
            heapq.heappop(loads)
        batch = batches[index]
        batch.members += tree.members
        batch.tokens += tree.tokens
        batch.flops += tree.flops
        heapq.heappush(loads, (batch.flops, index))
    return [batch.members for batch in batches if batch.members]
