"""How well a step used the machine."""

from collections.abc import Mapping, Sequence

from megarl.batching.packing import MicroBatch
from megarl.batching.plan import Flops


def forward_cost(batches: Sequence[MicroBatch], flops: Flops) -> int:
    """The FLOPs of one forward pass, in which a shared prefix counts once and an idle replica not at all."""
    total = 0
    for batch in batches:
        if len(batch.targets.ids):
            total += sum(map(flops.of_branch, batch.segments.query_lengths, batch.segments.key_lengths))
            total += len(batch.targets.places) * flops.head_row
    return total


def rates(metrics: Mapping[str, float], peak_flops: float) -> dict[str, float]:
    """`peak_flops` is that of all devices together."""
    return {
        "throughput/tokens_per_second": metrics["tokens/total"] / metrics["time/step"],
        "throughput/generated_per_second": metrics["tokens/generated"] / metrics["time/generate"],
        "throughput/mfu": metrics["flops"] / metrics["time/train"] / peak_flops,
    }
