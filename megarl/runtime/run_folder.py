"""The files of a run. Only rank 0 writes them, apart from the tensors of a checkpoint."""

import fcntl
import json
import math
import os
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any, BinaryIO

import yaml

from megarl.config.packaged import data_path
from megarl.config.reader import read_config
from megarl.config.schema import Config
from megarl.errors import UserError
from megarl.records import Group
from megarl.runtime.durable import (
    explaining_write_errors,
    partial_path,
    publish,
    replace_text,
    start_partial,
    sync,
)

EVAL_SAMPLES = "eval-samples"
_BY_STEP = ("rollouts", EVAL_SAMPLES)
_LOGS = ("metrics.jsonl", "eval.jsonl", "samples.jsonl")
_RECORDS = ("config.yaml", *_LOGS, *_BY_STEP)
_OF_TRACKERS = ("trackers", "tensorboard", "wandb")


def read_on(file: BinaryIO) -> list[dict[str, Any]]:
    """The records up to a line that is still being written, or that a kill cut short."""
    *lines, unfinished = file.read().split(b"\n")
    file.seek(-len(unfinished), os.SEEK_CUR)
    try:
        return [json.loads(line) for line in lines if line.strip()]
    except ValueError as error:
        raise UserError(f"{file.name} has a line that is not JSON: {error}. Mend or remove it.") from None


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.final = path / "final"
        self._lock = path / ".lock"

    def holds_finished(self, config: Config) -> bool:
        """True if this run, on whichever nodes, has finished here. Another's model is never overwritten."""
        if not self.final.exists():
            return False
        if (recorded := self.path / "config.yaml").exists():
            earlier = read_config(str(recorded), [f"run.dir={config.run.dir}"])
            free = {section: getattr(config, section) for section in ("slurm", "sandbox", "tracking")}
            if earlier.model_copy(update=free) == config:
                return True
            if config.run.steps > earlier.run.steps and self.checkpoints():
                return False
        raise UserError(
            f"{self.path} holds a finished run with another config. Set run.dir to a new folder, or raise "
            "run.steps to train on from its last checkpoint."
        )

    def lock(self) -> None:
        """Takes the folder until this process ends."""
        try:
            fcntl.flock(os.open(self._lock, os.O_RDWR | os.O_CREAT, 0o666), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another job is writing to {self.path}. Set run.dir to a new folder.") from None
        except OSError as error:
            raise UserError(
                f"Cannot lock {self._lock}: {error.strerror}. Put run.dir on a file system that has flock."
            ) from None

    def is_taken(self) -> bool:
        return self._lock.exists()

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:06d}"

    def checkpoints(self) -> list[Path]:
        """The whole ones, oldest first."""
        return _by_step(self.path / "checkpoints", r"step-(\d+)")

    def prune_checkpoints(self, keep: int) -> None:
        for path in self.checkpoints()[:-keep]:
            path.rename(partial_path(path))  # so that half of one is never taken for whole
        self._remove_partial_checkpoints()

    def begin(self, config: Config, step: int = 0) -> Path | None:
        """Makes the records end at `step`. Returns where an attempt that saved nothing was moved."""
        self._check_data_is_elsewhere(config)
        kept, text = None, config_text(config)
        with explaining_write_errors(self.path):
            self._remove_partial_checkpoints()
            if step:
                self._rewind(step, text)
            elif any((self.path / name).exists() for name in _RECORDS):
                kept = self._unused("attempt-{}")
                kept.mkdir()
                for name in (*_RECORDS, *_OF_TRACKERS):
                    if (self.path / name).exists():
                        (self.path / name).rename(kept / name)
            replace_text(self.path / "config.yaml", text)
        return kept

    def read(self, name: str) -> list[dict[str, Any]]:
        if not (path := self.path / name).exists():
            return []
        with path.open("rb") as file:
            return read_on(file)

    def append(self, name: str, record: Mapping[str, float]) -> None:
        self.append_lines(name, [finite_or_null(record)])

    def append_lines(self, name: str, records: Sequence[Mapping[str, Any]]) -> None:
        """On disk before it returns, so that no checkpoint is ever ahead of the records."""
        if not records:
            return
        with explaining_write_errors(path := self.path / name):
            with path.open("a") as file:
                file.writelines(json.dumps(record) + "\n" for record in records)
            sync(path)

    def write_rollouts(self, step: int, lines: Sequence[str], folder: str = "rollouts") -> None:
        with explaining_write_errors(path := self.path / folder / f"step-{step:06d}.jsonl"):
            path.parent.mkdir(exist_ok=True)
            replace_text(path, "".join(lines))

    @contextmanager
    def writing_final(self) -> Iterator[Path]:
        """The model appears in `final` whole or not at all."""
        with explaining_write_errors(self.final):
            yield start_partial(self.final)
            publish(self.final)

    def _check_data_is_elsewhere(self, config: Config) -> None:
        for source in config.data.files:
            if data_path(source).resolve() in {(self.path / name).resolve() for name in _RECORDS}:
                raise UserError(
                    f"The run would write over its own data, {source}. Set run.dir to a new folder."
                )

    def _rewind(self, step: int, text: str) -> None:
        """The steps after a checkpoint are made again. An earlier config or final model is kept."""
        if self.final.exists():
            self.final.rename(self._unused("final-{}"))
        if (recorded := self.path / "config.yaml").exists() and recorded.read_text() != text:
            shutil.copyfile(recorded, self._unused("config-{}.yaml"))
        for name in _LOGS:
            if (path := self.path / name).exists():
                records = [record for record in self.read(name) if record["step"] <= step]
                replace_text(path, "".join(json.dumps(record) + "\n" for record in records))
        for name in _BY_STEP:
            for path in _by_step(self.path / name, r"step-(\d+)\.jsonl", after=step):
                path.unlink()

    def _remove_partial_checkpoints(self) -> None:
        for path in _by_step(self.path / "checkpoints", r"step-(\d+)\.partial"):
            shutil.rmtree(path, ignore_errors=True)

    def _unused(self, pattern: str) -> Path:
        return next(path for number in count(1) if not (path := self.path / pattern.format(number)).exists())


def _by_step(folder: Path, pattern: str, after: int = 0) -> list[Path]:
    matches = ((re.fullmatch(pattern, path.name), path) for path in folder.glob("step-*"))
    numbered = sorted((int(match[1]), path) for match, path in matches if match)
    return [path for step, path in numbered if step > after]


def config_text(config: Config) -> str:
    return yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False)


def finite_or_null(metrics: Mapping[str, float]) -> dict[str, float | None]:
    """JSON has no NaN."""
    return {name: value if math.isfinite(value) else None for name, value in metrics.items()}


def rollout_lines(group: Group) -> str:
    task = group.draw.task
    shared = {"task": task.index, "group": group.draw.number, "prompt_ids": task.prompt_ids}
    return "".join(json.dumps(shared | vars(rollout)) + "\n" for rollout in group.rollouts)
