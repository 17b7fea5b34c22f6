"""An update on made-up rollouts: all that lies between graded rollouts and new weights."""

import random
from collections.abc import Callable
from typing import Any

import torch

from megarl.records import Draw, Group, Rollout, Task
from tools.bench.shapes import Shape

ANY_MODELS_IDS = 30_000


def random_groups(shape: Shape, vocab_size: int) -> list[Group]:
    generator = random.Random(0)

    def ids(count: int) -> list[int]:
        return generator.choices(range(vocab_size), k=count)

    def rollout() -> Rollout:
        tokens = shape.new_tokens
        return Rollout(ids(tokens), [-12.0] * tokens, [0] * tokens, "length", reward=generator.random())

    def group(number: int) -> Group:
        rollouts = [rollout() for _ in range(shape.samples)]
        # The given text is one of the rollouts, so that a cross-entropy term runs no more tokens.
        task = Task(number, "", "", ids(shape.prompt_tokens), {}, given_ids=rollouts[0].completion_ids)
        return Group(Draw(number, task, 0), rollouts)

    return list(map(group, range(shape.prompts)))


def start_updates(model: str, device: torch.device, **sections: Any) -> Callable[..., dict[str, float]]:
    """The function that it returns takes groups, quantities to score first, and keys of `algorithm`."""
    from megarl.algorithms.filters import select
    from megarl.batching.batcher import Batcher
    from megarl.config.algorithm import AlgorithmConfig
    from megarl.config.schema import Config
    from megarl.job import start_trainer
    from megarl.learner import Learner
    from megarl.model.layout import forward_flops
    from megarl.platform.stack import choose_stack
    from megarl.runtime.placement import Placement
    from megarl.runtime.world import join_world
    from megarl.tracking.tally import Tally
    from megarl.weights.source import open_model

    config = Config.model_validate({"model": {"path": model}, "data": {"train": "-"}, **sections})
    source, world = open_model(config.model), join_world(config.parallel, Placement())
    trainer = start_trainer(config, source, world, choose_stack(config.kernels, device, source.dtype))
    batcher = Batcher(config.parallel, world, forward_flops(source.config))

    def update(groups: list[Group], *scored: str, **keys: Any) -> dict[str, float]:
        algorithm = AlgorithmConfig.model_validate(keys)
        learner = Learner(algorithm, trainer, batcher, groups[0].rollouts[0].length, lambda: None)
        batch = learner.new_batch(tally := Tally())
        batch.extend(groups)
        batch.score(*scored)
        learner.learn(batch, select(batch, algorithm, len(groups)), config.optimizer.lr, tally)
        return Tally.merge([tally.settled()])

    return update
