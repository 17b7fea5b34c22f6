"""Scenarios about checkpoints and skipped updates. They run on every rank, as those of scenarios.py do."""

import math
import tempfile
from pathlib import Path

import pytest
import torch

from megarl.checkpoints.identity import identify
from megarl.checkpoints.progress import Progress, read_progress, restore
from megarl.checkpoints.tensors import copy_to_host
from megarl.checkpoints.writer import CheckpointWriter
from megarl.data.stream import Mix, TaskStream
from megarl.errors import UserError
from megarl.weights.source import open_path
from tests import oracle
from tests.layouts.rig import Rig, awkward_groups

# With a value head, a reference, an adaptive coefficient and running statistics.
_STATEFUL = {"name": "ppo", "kl_coef": 0.3, "kl_target": 1e-3, "kl_horizon": 58, "reward_scale": "running"}


def _next_update(rig):
    before = rig.whole()
    _, metrics = rig.step(awkward_groups(2))
    return {name: tensor - before[name] for name, tensor in rig.whole().items()}, metrics


def _stream():
    return TaskStream(Mix([], lambda row: None), 0)


def _identity(rig):
    return identify(rig.config, rig.source, [group.draw.task for group in awkward_groups(0)], [], rig.world)


def resuming(placement, models, model, layout, saved_at, dtype):
    """Two steps, a save, and the third step both without a break and from the checkpoint."""
    rig = Rig(placement, models / model, saved_at, _STATEFUL, dtype)
    for seed in range(2):
        rig.step(awkward_groups(seed))
    path = rig.world.broadcast(Path(tempfile.mkdtemp(dir=models.parent)) / "checkpoint")
    saved, progress = rig.whole(), Progress.of(_identity(rig), rig.learner, _stream(), [])
    writer = CheckpointWriter(rig.source, rig.world)
    writing = writer.start(copy_to_host(rig.trainer), {}, progress, path, lambda: None)
    expected, expected_metrics = _next_update(rig)  # while the checkpoint is being written
    writing.result()
    rig.world.barrier()

    rig = Rig(placement, models / model, layout, _STATEFUL, dtype)
    restore(path, read_progress(path, _identity(rig), rig.config), rig.config, rig.learner, _stream())
    restored, as_model = rig.whole(), dict(open_path(str(path)).tensors())
    update, metrics = _next_update(rig)
    return {
        "same_weights": all(torch.equal(restored[name], saved[name]) for name in saved),
        "opens_as_model": as_model.keys() == saved.keys() - {"value_weight"}
        and all(torch.equal(tensor.float(), saved[name]) for name, tensor in as_model.items()),
        "update_error": oracle.relative_error(update, expected),
        "file_sizes": [file.stat().st_size for file in path.glob("*.distcp")],
        "metrics": [metrics, expected_metrics],
    }


def skipping(placement, models, model, layout):
    """One rollout of one rank has a NaN in it. A twin trainer never sees those steps."""
    rig, twin = (Rig(placement, models / model, layout, {}) for _ in range(2))
    poisoned = awkward_groups(5)
    poisoned[1].rollouts[0].logprobs[0] = math.nan
    steps = [rig.step(groups)[1] for groups in (awkward_groups(0), poisoned, poisoned, awkward_groups(1))]
    for seed in range(2):
        twin.step(awkward_groups(seed))
    steps += [rig.step(poisoned)[1] for _ in range(2)]
    with pytest.raises(UserError) as error:
        rig.step(poisoned)
    ours, theirs = rig.whole(), twin.whole()
    return {
        "skipped": [step["updates/skipped"] for step in steps],
        "same_weights": all(torch.equal(ours[name], theirs[name]) for name in ours),
        "error": str(error.value),
    }
