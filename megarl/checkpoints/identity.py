"""What a run must keep if it is to go on from its checkpoint. Files count by content, wherever they lie."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from megarl.config.schema import Config
from megarl.data.task_set import TaskSet
from megarl.errors import UserError
from megarl.records import Task
from megarl.runtime.pulse import PULSE
from megarl.runtime.world import World
from megarl.weights.companions import companion_files
from megarl.weights.megatron_keys import places
from megarl.weights.source import SourceModel

type Identity = dict[str, Any]

_ROWS = "has other rows, weights or settings in `data`, or max_new_tokens leaves room for other prompts"
_DATA_SETTINGS = {"columns", "system_prompt", "chat_template_kwargs"}
_CHANGES = {
    "model.path": "has other weights, or another config or tokenizer",
    "model.dtype": "differs",
    "data.train": _ROWS,
    "data.eval": _ROWS,
    "run.seed": "differs, which would reorder the data",
    "algorithm.value_coef": "adds or removes the value head",
}


def identify(
    config: Config,
    source: SourceModel,
    train: Sequence[Task | str],
    held_out: Sequence[Task | str],
    world: World,
    is_format_1: bool = False,
) -> Identity:
    """A collective, in which each rank reads a share."""
    share = slice(world.rank, None, world.size)
    settings = config.data.model_dump(include=_DATA_SETTINGS, exclude_defaults=True)
    own = [json.dumps(settings, sort_keys=True)] if settings else []
    return {
        "data.format": 1 if is_format_1 else 2,
        "model.path": _digest(_model_parts(source, share), world),
        "model.dtype": config.model.dtype,
        "data.train": _digest(map(_row, [*train, *own][share]), world),
        "data.eval": _digest(map(_row, held_out[share]), world),
        "run.seed": config.run.seed,
        "algorithm.value_coef": bool(config.algorithm.value_coef),
    }


def contents(sets: Sequence[TaskSet]) -> list[Task | str]:
    """A large source counts by its files' bytes, since making all its tasks would take too long."""
    parts: list[Task | str] = []
    for each in sets:
        if each.is_large:
            usable = each.numbers if each.is_vetted else len(each.numbers)
            parts.append(json.dumps([each.first, [file.digest for file in each.rows.files], usable]))
            if "[" in (split := each.rows.source.split or ""):  # all slices of a split have the same files
                parts.append(split)
        else:
            parts += each.tried.values()
        if weight := each.rows.source.weight:
            parts.append(f"from row {each.first}, weight {weight}")
    return parts


def check_identity(now: Identity, saved: Identity, checkpoint: Path) -> None:
    if changes := [f"{key} {change}" for key, change in _CHANGES.items() if now[key] != saved[key]]:
        raise UserError(
            f"Cannot resume from {checkpoint}: {'; '.join(changes)}. Undo that, or set run.dir to a new "
            "folder. To start there from these weights, set model.path to the checkpoint."
        )


def _model_parts(source: SourceModel, share: slice) -> Iterator[tuple[str, Any]]:
    for parameter in list(places(source.config))[share]:
        for name, tensor in source.weights.read(parameter).items():
            yield name, tensor.contiguous().view(torch.uint8).numpy()
    for path in sorted([source.folder / "config.json", *companion_files(source)])[share]:
        yield path.name, path.read_bytes()


def _row(task: Task | str) -> tuple[str, bytes]:
    """Not its token ids, since some chat templates print today's date."""
    if isinstance(task, str):
        return "", task.encode()
    return str(task.index), json.dumps([task.prompt, task.columns], sort_keys=True, default=repr).encode()


def _digest(parts: Iterable[tuple[str, Any]], world: World) -> str:
    """A sum of the parts' hashes, so that it does not depend on how they were shared out."""
    total = 0
    for name, content in parts:
        digest = hashlib.sha256(f"{name}\0".encode())
        digest.update(content)
        total += int.from_bytes(digest.digest())
        PULSE.tick()
    return f"{sum(world.gather(total)) % 2**256:064x}"
