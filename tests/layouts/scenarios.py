"""Runs on every rank and measures. The tests judge rank 0's measurements.

Starting ranks takes most of the time, so one launch runs every scenario of its size.
"""

import random
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from statistics import fmean, pstdev

import numpy as np
import torch
from safetensors.torch import load_file

from megarl import loop
from megarl.batching.packing import Targets
from megarl.config.schema import Config
from megarl.job import start_job
from megarl.model.head import Head
from megarl.records import Group, Sample
from megarl.tracking.tally import Tally
from tests import oracle
from tests import plain_algorithms as plain
from tests.layouts.algorithms import ALGORITHMS, PARTS
from tests.layouts.rig import BUCKET_MB, Rig, awkward_groups, forget_world, world_for
from tests.plain_algorithms import TEMPERATURE

_jobs = []  # an engine that is collected would take the process group with it


def compare(rig, recipe, groups, updates, metrics):
    return None if rig.world.rank else _judge(rig, recipe, groups, updates, metrics)


def compare_later(rig, recipe, groups, holders=None):
    """Makes a step. Every rank then has all that the oracle needs, so any may call it."""
    return partial(_judge, rig, recipe, groups, *rig.step(groups, holders))


def _judge(rig, recipe, groups, updates, metrics):
    folder, turns = rig.source.folder, rig.config.algorithm.mini_batches
    kept = plain.prepare(recipe, groups, oracle.load(folder, updates[0][0]), oracle.load(folder))
    errors, losses, norms = [], [], []
    for number, (weights, gradient) in enumerate(updates):
        policy, turn = oracle.load(folder, weights), slice(number % turns, None, turns)
        loss = plain.loss(recipe, kept[turn], policy, [group.draw.task for group in groups[turn]])
        expected = oracle.gradient(policy, loss)
        errors.append(oracle.relative_error(gradient, expected))
        losses.append(loss.item())
        norms.append(torch.cat([tensor.flatten() for tensor in expected.values()]).double().norm().item())
    clipped = any(item.was_clipped for group in kept for item in group)
    return {
        "errors": errors,
        "loss": fmean(losses),
        "grad_norm": fmean(norms),
        "clipped": clipped,
        "metrics": metrics,
    }


def gradients(placement, models, model, layout, algorithm):
    """Under a KL term there are two steps, so that the policy has left its reference."""
    config, recipe = ALGORITHMS[algorithm]
    rig, batches = Rig(placement, models / model, layout, config), [awkward_groups(0)]
    if (recipe.beta and algorithm != "every-path") or algorithm == "plain":
        batches.append(awkward_groups(1))
    if algorithm in ("plain", "reference"):
        batches.append(awkward_groups(2)[1:2])  # too little for every replica
    steps = [compare_later(rig, recipe, groups) for groups in batches]
    shards = rig.trainer.policy.shards()
    ends = [
        getattr(shards.get(name), "data", None)
        for name in ("embedding.word_embeddings.weight", "output_layer.weight")
    ]
    ends = rig.world.gather(ends)
    first, last = ends[0][0], ends[-placement.size // layout.get("pipeline", 1)][1]
    return {
        "steps": steps,
        "has_reference": rig.trainer.reference is not None,
        "wants_reference": bool(recipe.beta),
        "tied_copies_equal": not rig.source.config.tie_word_embeddings
        or last is None
        or torch.equal(first, last),
    }


def splits(placement, models, model, layout, seed):
    """A seeded choice of algorithm, of the rank that holds each group, and of the micro-batches' size."""
    generator = random.Random(seed)
    config, recipe = ALGORITHMS[generator.choice(sorted(ALGORITHMS))]
    rig = Rig(placement, models / model, layout, config, budget=generator.choice([1, 20, 37, 64, 1000]))
    groups = awkward_groups(seed)
    return compare_later(rig, recipe, groups, generator.choices(range(placement.size), k=len(groups)))


def nothing_to_train(placement, models, model, layout):
    nothing_passes = {"filters": [{"type": "range", "metric": "entropy", "min": 99}]}
    results = {}
    for name, reward, algorithm in [
        ("flat", 0.35, {}),
        ("unrewarded", None, {"name": "scalerl"}),
        ("filtered", 1.0, {"name": "ppo", "kl_coef": 0.1, "kl_target": 1, "epochs": 2, **nothing_passes}),
        ("filtered-gspo", 1.0, {"name": "gspo", "weights": [{"metric": "length"}], **nothing_passes}),
    ]:
        groups = [
            Group(group.draw, [replace(rollout, reward=reward) for rollout in group.rollouts])
            for group in awkward_groups(0)
        ]
        updates, metrics = Rig(placement, models / model, layout, algorithm).step(groups)
        largest = max(float(tensor.abs().max()) for _, gradient in updates for tensor in gradient.values())
        results[name] = metrics | {"largest": largest}
    return results


def controllers(placement, models, model, layout):
    """Three steps in which the KL coefficient adapts and rewards are divided by their running std."""
    config = {"name": "rloo", "kl_coef": 0.3, "kl_target": 1e-3, "kl_horizon": 58, "reward_scale": "running"}
    rig, rewards, steps = Rig(placement, models / model, layout, config), [], []
    for seed in range(3):
        groups = awkward_groups(seed)
        rewards += [r.reward for group in groups for r in group.rollouts if r.reward is not None]
        updates, metrics = rig.step(groups)
        recipe = plain.recipe("rloo", beta=metrics["kl/coef"], reward_scale=pstdev(rewards))
        steps.append(compare(rig, recipe, groups, updates, metrics))
    return steps


def adamw(placement, models, model, layout):
    """Three clipped updates with weight decay, beside torch's optimizer on the oracle's gradients."""
    rig = Rig(
        placement, models / model, layout, {}, optimizer={"lr": 1e-3, "weight_decay": 0.5, "clip_grad": 0.1}
    )
    policy, start, recipe = oracle.load(models / model), rig.whole(), plain.recipe("grpo")
    by_decay = [
        {"params": [p for p in policy.parameters() if p.dim() == dims], "weight_decay": decay}
        for dims, decay in ((1, 0.0), (2, 0.5))
    ]
    optimizer = torch.optim.AdamW(by_decay, lr=1e-3)
    for seed in range(3):
        rig.step(awkward_groups(seed))
        if placement.rank == 0:
            optimizer.zero_grad()
            plain.loss(recipe, plain.prepare(recipe, awkward_groups(seed), policy, policy), policy).backward()
            torch.nn.utils.clip_grad_norm_(policy.parameters(), 0.1)
            optimizer.step()
    moved = {name: tensor - start[name] for name, tensor in rig.whole().items()}
    return oracle.relative_error(
        moved, {name: p.detach() - start[name] for name, p in policy.named_parameters()}
    )


def bfloat16(placement, models, model, layout):
    stored = {
        name: tensor.float() for name, tensor in load_file(models / model / "model.safetensors").items()
    }
    rig, groups = Rig(placement, models / model, layout, {}, "bfloat16", {"lr": 0}), awkward_groups(0)
    comparison, after = compare(rig, plain.recipe("grpo"), groups, *rig.step(groups)), rig.whole()
    return {
        "unchanged": set(after) == set(stored)
        and all(torch.equal(after[name], stored[name]) for name in stored),
        "dtypes": sorted({str(shard.dtype) for shard in rig.trainer.policy.shards().values()}),
        "master_dtypes": sorted({str(master.dtype) for master in rig.trainer.optimizer.get_parameters()}),
        "comparison": comparison,
    }


def _samples(groups):
    return [
        Sample.of(g.draw, r.completion_ids, sampler_logprobs=r.logprobs) for g in groups for r in g.rollouts
    ]


def repeatability(placement, models, model, layout):
    rig = Rig(placement, models / model, layout, {})
    batches = rig.learner.batcher.distribute(_samples(awkward_groups(0))).batches
    first, second = (
        torch.cat([scores["logprobs"] for scores in rig.trainer.score(batches, False, False, Tally())])
        for _ in range(2)
    )
    return {"training": rig.trainer.policy.last.training, "identical": torch.equal(first, second)}


def buckets(placement, models, model, layout):
    """The size of each piece of storage that a stream's tensors arrive in."""
    tensors = dict(Rig(placement, models / model, layout, {}).trainer.weights(BUCKET_MB))
    return {
        "largest_storage": max(tensor.untyped_storage().nbytes() for tensor in tensors.values()),
        "model": sum(tensor.nbytes for tensor in tensors.values()),
        "limit": BUCKET_MB * 2**20,
    }


def zero_logits(placement, models, vocab_size, padded):
    """The logprob of id 0 under zero logits, and its gradient by each logit."""
    world, weight = world_for(placement, tensor=placement.size), torch.zeros(padded // placement.size, 1)
    head, grad, first = (
        Head(weight, placement.rank * len(weight), vocab_size, 1.0, world.tensor_group),
        torch.zeros_like(weight),
        torch.tensor([0]),
    )
    targets, hidden = Targets(first, np.array([0, 1]), first, first), torch.ones(1, 1)
    head.backward(hidden, targets, lambda chunk, tokens: chunk.logprobs.sum(), grad)
    logprob = head.score(hidden, targets)["logprobs"].item()
    return {"logprob": logprob, "grad": torch.cat(world.gather(grad))[:, 0].tolist()}


@contextmanager
def started(placement, models, model, layout, reward, rollout, dtype="float32", checkpoint=None, **sections):
    config = Config(
        model={"path": str(models / model), "dtype": dtype},
        rewards=[{"type": "python", "function": f"{PARTS}:{reward}"}],
        rollout={"prompts_per_step": 4, "sync_bucket_mb": BUCKET_MB} | rollout,
        parallel=layout,
        **{"data": {"train": str(models / "prompts.jsonl")}, "optimizer": {"lr": 3e-3}} | sections,
    )
    forget_world()
    is_vllm = config.rollout.engine == "vllm"
    if is_vllm and _jobs:
        from vllm.distributed import destroy_model_parallel

        destroy_model_parallel()
    with start_job(config, placement, print, checkpoint) as job:
        _jobs.extend([job] * is_vllm)
        yield job


def learning(placement, models, model, layout, preset):
    """The toy task is to begin with one particular token of 17."""
    rollout = {"engine": "transformers", "samples_per_prompt": 16, "max_new_tokens": 3}
    algorithm = {"name": preset, "overlong_fraction": 0, "refill_rounds": 2 if preset == "dapo" else 0}
    steps = []
    with started(placement, models, model, layout, "starts_with_a", rollout, algorithm=algorithm) as job:
        while (
            len(steps) < 40 and not job.stream.is_exhausted and not (steps and steps[-1]["reward/mean"] > 0.8)
        ):
            steps.append(loop.step(job)[0])
    return steps


def refilling(placement, models, model, layout):
    """Half of the tasks are always filtered."""
    rollout = {"engine": "transformers", "samples_per_prompt": 3, "max_new_tokens": 4}
    algorithm = {"filters": [{"type": "python", "function": f"{PARTS}:even_tasks"}], "refill_rounds": 9}
    optimizer = {"lr": 1e-3, "warmup_steps": 2, "decay": "linear"}
    sections = {"algorithm": algorithm, "optimizer": optimizer, "run": {"steps": 4}}
    with started(placement, models, model, layout, "share_of_a", rollout, **sections) as job:
        steps = [loop.step(job)[0] for _ in range(4)]
        (optimizer,) = job.learner.trainer.optimizer.chained_optimizers
        updates = {int(state["step"]) for state in optimizer.optimizer.state.values()}
        return {"steps": steps, "updates": sorted(updates), "last_lr": optimizer.param_groups[0]["lr"]}


def offloading(placement, models, model, layout, dtype):
    """The same run with and without. Its filter needs the trainer between two rounds of generation."""
    rollout = {"engine": "transformers", "samples_per_prompt": 3, "max_new_tokens": 4}
    filters = [{"type": "top", "metric": "entropy", "percent": 25}]
    algorithm, results = {"kl_coef": 0.1, "filters": filters, "refill_rounds": 1}, []
    for offload in (False, True):
        sections = {"offload": dict.fromkeys(("gradients", "optimizer", "reference", "parameters"), offload)}
        with started(
            placement, models, model, layout, "share_of_a", rollout, dtype, algorithm=algorithm, **sections
        ) as job:
            steps = [loop.step(job)[0] for _ in range(3)]
            memory = job.learner.trainer.memory()
            held = {
                name: sum(t.untyped_storage().nbytes() for t in tensors) for name, tensors in memory.items()
            }
            job.handover.to_trainer()
            checksum = sum(tensor.double().sum().item() for _, tensor in job.learner.trainer.weights(1))
        results.append(
            {
                "held": held,
                "checksum": checksum,
                "steps": [(s["grad_norm"], s["refill/rounds"]) for s in steps],
            }
        )
    return results


def colocated(placement, models, model, layout, engine, engine_ranks, offload=False, **truncation):
    """The real loop. Steps 2 to 4 each sample after an update, from prompts that fill the prefix cache."""
    rollout = {
        "engine": engine,
        "tensor_parallel": engine_ranks,
        "samples_per_prompt": 4,
        "max_new_tokens": 10,
    }
    rollout |= {"temperature": TEMPERATURE, **truncation}
    sections = {"offload": dict.fromkeys(("gradients", "optimizer", "reference", "parameters"), offload)}
    with started(placement, models, model, layout, "share_of_a", rollout, **sections) as job:
        return [_measured_step(job, models / model) for _ in range(4)]


def _measured_step(job, folder):
    trainer, gaps, weights = job.learner.trainer, [0.0], {}

    def measure_and_compute(batches, loss, tally):
        weights.update({name: tensor.clone() for name, tensor in trainer.weights(BUCKET_MB)})
        results = type(trainer).compute_gradient(trainer, batches, loss, tally)
        for batch, result in zip(batches, results, strict=False):
            gaps.extend((result["logprobs"] - batch.per_token.get("sampler_logprobs", 0)).abs().tolist())
        return results

    trainer.compute_gradient = measure_and_compute
    metrics, own_groups = loop.step(job)
    groups = sorted(
        (group for part in job.world.gather(own_groups) for group in part), key=lambda g: g.draw.number
    )
    trainer_gap = max(job.world.gather(max(gaps)))
    if job.world.rank:
        return None
    policy, sequences = (
        oracle.load(folder, weights),
        [(g.draw.task.prompt_ids, r) for g in groups for r in g.rollouts],
    )

    def gap_to(model):
        scored = [
            oracle.score(model, prompt, r.completion_ids, TEMPERATURE).logprobs for prompt, r in sequences
        ]
        return (
            (torch.cat(scored) - torch.tensor([x for _, r in sequences for x in r.logprobs]))
            .abs()
            .max()
            .item()
        )

    def likelier_ids(prompt, ids):
        logits = policy(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1]
        return (logits > logits[range(len(ids)), ids][:, None]).sum(1).max().item()

    return {
        "trainer_gap": trainer_gap,
        "oracle_gap": gap_to(policy),
        "gap_to_first_weights": gap_to(oracle.load(folder)),
        "worst_rank": max(likelier_ids(prompt, rollout.completion_ids) for prompt, rollout in sequences),
        "metrics": metrics,
        "groups": [[vars(rollout) for rollout in group.rollouts] for group in groups],
        "prompts": [group.draw.task.prompt_ids for group in groups],
    }
