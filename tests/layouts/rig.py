"""A real learner that is fed with given rollouts, and shows each update's weights and gradient."""

import copy
import random
from types import SimpleNamespace

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from megarl.batching.batcher import Batcher
from megarl.config.schema import Config, ParallelConfig
from megarl.job import start_trainer
from megarl.learner import Learner
from megarl.model.layout import forward_flops
from megarl.platform.stack import choose_stack
from megarl.records import Draw, Group, Rollout, Task
from megarl.rollout.filling import fill
from megarl.runtime.world import join_world
from megarl.tracking.tally import Tally
from megarl.weights.reshard import stream_weights
from megarl.weights.source import open_model
from tests import tiny
from tests.plain_algorithms import MAX_NEW_TOKENS, TEMPERATURE

BUCKET_MB = 0.02  # several parameters to a bucket, and several buckets to a stage


_worlds = {}


def world_for(placement, **layout):
    """Making groups is slow, so consecutive cases with the same sizes share them."""
    key = tuple(layout.get(name, 1) for name in ("tensor", "pipeline", "context", "expert", "interleave"))
    if key not in _worlds:
        forget_world()
        _worlds[key] = join_world(ParallelConfig(**layout), placement)
    return _worlds[key]


def forget_world():
    _worlds.clear()


def awkward_groups(seed):
    """Unequal lengths, shared openings, duplicates, a flat group, and missing and dense rewards."""
    generator = random.Random(seed)

    def ids(count):
        return generator.choices(range(tiny.VOCAB_SIZE), k=count)

    groups = []
    for number, prompt_length in enumerate([1, 9, 20, 5, 33]):
        opening = ids(3)
        completions = [
            ids(1),
            ids(9 if number == 3 else 11),
            opening + ids(4),
            opening + ids(6),
            opening,
            opening,
        ]
        rewards = [0.35] * 6 if number == 3 else [generator.random() for _ in completions]
        if number == 1:
            rewards[2] = None
        rollouts = [
            # Logprobs that are far enough from the trainer's for the correction and its cap to matter.
            Rollout(
                tokens,
                [generator.uniform(-4.5, -2) for _ in tokens],
                [0] * len(tokens),
                "length",
                reward=reward,
            )
            for tokens, reward in zip(completions, rewards, strict=True)
        ]
        rollouts[3].token_rewards = [generator.uniform(-0.2, 0.2) for _ in completions[3]]
        task = Task(number, "", "", ids(prompt_length), {}, given_ids=opening + ids(number))
        groups.append(Group(Draw(number, task, 0), rollouts))
    return groups


class Rig:
    def __init__(self, placement, folder, layout, algorithm, dtype="float32", optimizer=None, budget=48):
        self.config = Config(
            model={"path": str(folder), "dtype": dtype},
            data={"train": "unused"},
            algorithm={"refill_rounds": 0} | algorithm,
            rollout={"temperature": TEMPERATURE, "max_new_tokens": MAX_NEW_TOKENS},
            parallel=layout | {"micro_batch_tokens": budget},
            optimizer=optimizer or {"lr": 3e-3},
        )
        self.world = world_for(placement, **layout)
        self.source = open_model(self.config.model)
        stack = choose_stack(self.config.kernels, self.world.device, self.source.dtype)
        self.trainer = start_trainer(self.config, self.source, self.world, stack)
        batcher = Batcher(self.config.parallel, self.world, forward_flops(self.source.config))
        self.learner = Learner(self.config.algorithm, self.trainer, batcher, MAX_NEW_TOKENS, lambda: None)
        if self.trainer.policy.last.value_weight is not None:  # at zero, it would hide faults
            weight = self.trainer.policy.last.value_weight.data
            weight.copy_(torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)) * 0.1)

    def step(self, groups, holders=None):
        """Returns the weights and the gradient of each update, and the metrics."""
        holders = holders or [number % self.world.size for number in range(len(groups))]
        own = [group for group, holder in zip(groups, holders, strict=True) if holder == self.world.rank]
        updates, tally, config = [], Tally(), self.config

        def record_and_apply(lr):
            updates.append((self.whole(lambda parameter: parameter.data), self.whole(self._reduced_gradient)))
            return type(self.trainer).apply_gradient(self.trainer, lr)

        self.trainer.apply_gradient = record_and_apply
        stream = SimpleNamespace(take=lambda count: [], retired=set(), is_exhausted=False)
        collector = SimpleNamespace(collect=lambda *arguments: copy.deepcopy(own))
        batch = self.learner.new_batch(tally)
        selection, metrics = fill(batch, stream, collector, config.rollout, config.algorithm, tally)
        metrics |= self.learner.learn(batch, selection, config.optimizer.lr, tally)
        return updates, Tally.merge(self.world.gather(tally.settled())) | metrics

    def whole(self, tensor_of=lambda parameter: parameter.data):
        policy = self.trainer.policy
        shards = {name: tensor_of(parameter) for name, parameter in policy.shards().items()}
        tensors = dict(stream_weights(shards, self.source.config, self.world, 2**20))
        if self.config.algorithm.value_coef:
            own = None if policy.last.value_weight is None else tensor_of(policy.last.value_weight).clone()
            tensors["value_weight"] = self.world.gather(own)[-1]
        return {name: tensor.to("cpu", torch.float32, copy=True) for name, tensor in tensors.items()}

    def _reduced_gradient(self, parameter):
        """What the optimizer is about to use: each data-parallel rank holds a range of it."""
        gradient = torch.zeros_like(parameter.main_grad)
        for optimizer in self.trainer.optimizer.chained_optimizers:
            if parameter in getattr(optimizer, "model_param_gbuf_map", ()):
                owned = optimizer._get_model_param_range_map(parameter)["param"]
                gradient.view(-1)[owned.start : owned.end] = parameter.main_grad.view(-1)[
                    owned.start : owned.end
                ]
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        if not getattr(parameter, "allreduce", True):
            group = parallel_state.get_expert_data_parallel_group()
        if group.size() > 1:
            dist.all_reduce(gradient, group=group)
        return gradient
