"""Peak tensor memory of a loss with one term and with five: python -m tools.bench.loss_memory [MODEL]

Both get the same rollouts. Memory is the profiler's running sum of allocations, on the device that trains.
"""

import random
import sys
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import torch

from megarl.algorithms.filters import select
from megarl.batching.batcher import Batcher
from megarl.config.schema import Config
from megarl.job import start_trainer
from megarl.learner import Learner
from megarl.model.head import Head
from megarl.model.layout import forward_flops
from megarl.platform.stack import choose_stack
from megarl.records import Draw, Group, Rollout, Task
from megarl.runtime.placement import Placement
from megarl.runtime.world import World, join_world
from megarl.tracking.tally import Tally
from megarl.weights.source import open_model

PROMPTS, SAMPLES, PROMPT_TOKENS, NEW_TOKENS = 4, 8, 64, 64
LOSSES: dict[str, dict[str, Any]] = {
    "policy": {},
    "policy, KL, entropy, value, cross-entropy": {
        "kl_coef": 0.1,
        "entropy_coef": 0.01,
        "value_coef": 0.5,
        "cross_entropy_coef": 0.1,
    },
}


def random_groups(vocab_size: int) -> list[Group]:
    generator = random.Random(0)

    def ids(count: int) -> list[int]:
        return generator.choices(range(vocab_size), k=count)

    groups = []
    for number in range(PROMPTS):
        rollouts = [
            Rollout(
                ids(NEW_TOKENS), [-10.0] * NEW_TOKENS, [0] * NEW_TOKENS, "length", reward=generator.random()
            )
            for _ in range(SAMPLES)
        ]
        # The given text is one of the rollouts, so that both losses run the same tokens.
        task = Task(number, "", "", ids(PROMPT_TOKENS), {}, given_ids=rollouts[0].completion_ids)
        groups.append(Group(Draw(number, task, 0), rollouts))
    return groups


def peaks(work: Callable[[], object], device: torch.device) -> tuple[int, int]:
    """The most that is allocated during `work`, and the most that the head adds while it runs."""
    with torch.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    memory = [e for e in events if e.name() == "[memory]" and e.device_type().name.lower() == device.type]
    head = next(event for event in events if event.name() == "head")
    in_head = [event for event in memory if head.start_ns() <= event.start_ns() <= head.end_ns()]
    return max(accumulate(e.nbytes() for e in memory)), max(accumulate(e.nbytes() for e in in_head))


def measure(model: str, algorithm: dict[str, Any], world: World) -> tuple[int, int]:
    config = Config.model_validate({"model": {"path": model}, "data": {"train": "-"}, "algorithm": algorithm})
    source = open_model(config.model)

    def two_steps() -> None:
        """The second has the optimizer's state beside its activations."""
        trainer = start_trainer(
            config, source, world, choose_stack(config.kernels, world.device, source.dtype)
        )
        batcher = Batcher(config.parallel, world, forward_flops(source.config))
        learner = Learner(config.algorithm, trainer, batcher, NEW_TOKENS, ready_trainer=lambda: None)
        for _ in range(2):
            batch = learner.new_batch(Tally())
            batch.extend(random_groups(source.config.vocab_size))
            learner.learn(batch, select(batch, config.algorithm, PROMPTS), 1e-6, Tally())

    return peaks(two_steps, world.device)


def main() -> None:
    model = sys.argv[1] if len(sys.argv) > 1 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    world = join_world(Config.model_fields["parallel"].default, Placement())
    Head.backward = torch.profiler.record_function("head")(Head.backward)
    results = {name: measure(model, algorithm, world) for name, algorithm in LOSSES.items()}
    base_whole, base_head = results["policy"]
    for name, (whole, head) in results.items():
        print(
            f"{name}: trainer {whole / 2**20:.0f} MiB ({whole / base_whole:.3f}x), "
            f"head and loss {head / 2**20:.1f} MiB ({head / base_head:.3f}x)"
        )


if __name__ == "__main__":
    main()
