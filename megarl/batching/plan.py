"""Decides which replica runs which samples, in which micro-batch.

The plan is a pure function of the summaries, so every rank derives the same one. It holds that:
- each sample is in exactly one micro-batch;
- a micro-batch is within the token budget, unless it is one sequence that is longer;
- a group is split, and its prompt repeated, only where it is over the budget;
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

    shares = _balance(sorted(_trees(summaries, flops, budget), key=lambda tree: -tree.flops), replicas)
    # As few as the budget allows, but enough to keep each pipeline stage busy.
    size = min(budget, enough)
    aims = [max(math.ceil(sum(tree.tokens for tree in share) / size), layout.pipeline) for share in shares]
    plan = [_micro_batches(share, count, budget) for share, count in zip(shares, allowed(aims), strict=True)]
    counts = allowed([len(batches) for batches in plan])
    return [
        batches + [[] for _ in range(count - len(batches))]
        for batches, count in zip(plan, counts, strict=True)
    ]


def _trees(summaries: Sequence[Summary], flops: Flops, budget: int) -> list[_Load]:
    trees: list[_Load] = []
    group, room = None, 0
    for index, summary in enumerate(summaries):
        shared = summary.shared
        if summary.group != group or summary.inputs - shared > room:
            trees.append(_Load())
            group, shared = summary.group, 0
        tree, new = trees[-1], summary.inputs - shared
        tree.members.append(index)
        tree.tokens += new
        tree.flops += new * flops.token + min(new, summary.trained) * flops.head_row
        tree.flops += (summary.inputs**2 - shared**2) // 2 * flops.attended_pair
        room = max(budget - tree.tokens, 0)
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
