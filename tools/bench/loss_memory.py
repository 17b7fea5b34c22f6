"""Peak tensor memory of a loss with one term and with five: python -m tools.bench.loss_memory [MODEL]

Both get the same rollouts. Memory is the profiler's running sum of allocations, on the device that trains.
"""

import sys
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from megarl.model.head import Head
from megarl.platform.device import claim_device
from megarl.weights.source import open_path
from tools.bench.shapes import MODEL, Shape
from tools.bench.update import random_groups, start_updates

SHAPE = Shape(prompts=4, prompt_tokens=64, new_tokens=64)
LOSSES: dict[str, dict[str, Any]] = {
    "policy": {},
    "policy, KL, entropy, value, cross-entropy": {
        "kl_coef": 0.1,
        "entropy_coef": 0.01,
        "value_coef": 0.5,
        "cross_entropy_coef": 0.1,
    },
}


def peaks(work: Callable[[], object], device: torch.device) -> tuple[int, int]:
    """The most that is allocated during `work`, and the most that the head adds while it runs."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    memory = [e for e in events if e.name() == "[memory]" and e.device_type().name.lower() == device.type]
    head = next(event for event in events if event.name() == "head")
    in_head = [event for event in memory if head.start_ns() <= event.start_ns() <= head.end_ns()]
    return max(accumulate(e.nbytes() for e in memory)), max(accumulate(e.nbytes() for e in in_head))


def two_updates(model: str, algorithm: dict[str, Any], device: torch.device) -> None:
    """The second has the optimizer's state beside its activations."""
    update = start_updates(model, device, algorithm=algorithm)
    vocab_size = open_path(model).config.vocab_size
    for _ in range(2):
        update(random_groups(SHAPE, vocab_size), **algorithm)


def main() -> None:
    model, device = sys.argv[1] if len(sys.argv) > 1 else MODEL, claim_device(0)
    Head.backward = torch.profiler.record_function("head")(Head.backward)
    results = {
        name: peaks(partial(two_updates, model, keys, device), device) for name, keys in LOSSES.items()
    }
    base_whole, base_head = results["policy"]
    for name, (whole, head) in results.items():
        print(
            f"{name}: trainer {whole / 2**20:.0f} MiB ({whole / base_whole:.3f}x), "
            f"head and loss {head / 2**20:.1f} MiB ({head / base_head:.3f}x)"
        )


if __name__ == "__main__":
    main()
