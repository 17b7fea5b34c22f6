"""Moves samples from the ranks that graded them to the ranks that compute on them, and results back."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
from torch import Tensor

from megarl.batching.packing import MicroBatch, pack, unpack
from megarl.batching.plan import Flops, plan_step, summarise
from megarl.config.parallel import ParallelConfig
from megarl.platform.device import tokens_that_saturate
from megarl.records import Sample
from megarl.runtime.world import World


@dataclass(frozen=True)
class Shipment:
    batches: list[MicroBatch]  # this replica's
    senders: list[
        list[tuple[int, int]]
    ]  # for each sample of each: the rank that sent it, and its place there
    is_empty: bool  # on all ranks


@dataclass(frozen=True)
class Batcher:
    """Both methods are collectives."""

    config: ParallelConfig
    world: World
    flops: Flops

    def distribute(self, samples: Sequence[Sample]) -> Shipment:
        """Summaries go to every rank, and tokens only to the replica that the plan gives them to."""
        world, config = self.world, self.config
        summarised = summarise(samples)
        by_rank = world.gather(list(summarised.values()))
        summaries = [summary for of_rank in by_rank for summary in of_rank]
        plan = plan_step(summaries, self.flops, world.replicas, config, tokens_that_saturate(world.device))
        first = [0, *accumulate(map(len, by_rank))][world.rank]
        own = {
            index: (samples[place], (world.rank, place))
            for index, place in enumerate(summarised, start=first)
        }
        by_replica = [
            {index: own[index] for batch in batches for index in batch if index in own} for batches in plan
        ]
        parts = world.exchange([by_replica[replica] for replica in world.replica_of_rank])
        received = {index: entry for part in parts for index, entry in part.items()}
        batches = [[received[index] for index in batch] for batch in plan[world.replica]]
        return Shipment(
            [
                pack([sample for sample, _ in batch], world.device, world.head_group.size())
                for batch in batches
            ],
            [[sender for _, sender in batch] for batch in batches],
            is_empty=not summaries,
        )

    def bring_back(
        self, shipment: Shipment, results: Sequence[Mapping[str, Tensor]]
    ) -> list[dict[str, np.ndarray]]:
        """From per-token results for each micro-batch, to those of each sample that this rank sent."""
        outgoing: defaultdict[int, dict[int, dict[str, np.ndarray]]] = defaultdict(dict)
        if self.world.speaks_for_replica:
            for batch, senders, result in zip(shipment.batches, shipment.senders, results, strict=True):
                for (rank, place), known in zip(senders, unpack(batch, result), strict=False):
                    outgoing[rank][place] = known
        parts = self.world.exchange([outgoing[rank] for rank in range(self.world.size)])
        by_place = {place: known for part in parts for place, known in part.items()}
        return [by_place[place] for place in range(len(by_place))]
