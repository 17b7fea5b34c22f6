"""Each tracker's own client, behind the few calls that a sender makes. Making one opens or resumes a run."""

import math
import os
import re
import shutil
import uuid
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from megarl.config.tracking import TrackingConfig
from megarl.tracking.ledger import Entry

type Ending = Literal["FINISHED", "KILLED", "FAILED"]

_LONGEST_MLFLOW_NAME = 250


class Run(NamedTuple):
    folder: Path
    name: str
    known_id: str | None  # the tracker's, from an earlier start
    parameters: dict[str, Any]


class Client(Protocol):
    run_id: str
    held: int | None  # how many entries the tracker has; None if it has all that `send` took

    def describe(self) -> None:
        """The rest of the set-up. By now the id is kept, so a failure costs no second run."""

    def send(self, entries: Sequence[Entry]) -> None: ...

    def end(self, ending: Ending) -> None: ...


class Mlflow:
    held: int | None = None

    def __init__(self, config: TrackingConfig, run: Run) -> None:
        assert config.mlflow
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        # By default it would say nothing of a failure for minutes. The sender tries again anyway.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")
        from mlflow import MlflowClient

        self._client, self._parameters = MlflowClient(config.mlflow.uri), run.parameters
        known = self._find(run.known_id) or self._find(os.environ.get("MLFLOW_RUN_ID"))
        self._run = known or self._client.create_run(
            self._experiment(config.mlflow.experiment), run_name=run.name
        )
        self.run_id: str = self._run.info.run_id

    def describe(self) -> None:
        """A parameter cannot change, so a value that a resume has changed becomes a tag."""
        from mlflow.entities import Param, RunTag

        values = {mlflow_name(key): str(value) for key, value in self._parameters.items()}
        first, tagged = self._run.data.params, self._run.data.tags
        params = [Param(key, value) for key, value in values.items() if key not in first]
        tags = [
            RunTag(k, value) for k, value in values.items() if first.get(k, value) != value or k in tagged
        ]
        self._client.log_batch(self.run_id, params=params, tags=tags, synchronous=True)
        self._client.update_run(self.run_id, status="RUNNING")

    def send(self, entries: Sequence[Entry]) -> None:
        """Sending an entry twice does no harm, since MLflow keeps one of two points with the same time."""
        from mlflow.entities import Metric

        metrics = [
            Metric(mlflow_name(name), value, round(entry.timestamp * 1000), entry.step)
            for entry in entries
            for name, value in _points(entry).items()
        ]
        self._client.log_batch(self.run_id, metrics, synchronous=True)

    def end(self, ending: Ending) -> None:
        self._client.set_terminated(self.run_id, ending)

    def _find(self, run_id: str | None) -> Any:
        """None if the run was deleted, or is on another server."""
        from mlflow import MlflowException

        try:
            run = self._client.get_run(run_id) if run_id else None
        except MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return None
        return run if run and run.info.lifecycle_stage == "active" else None

    def _experiment(self, name: str | None) -> str:
        name = name or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        if not name and (given := os.environ.get("MLFLOW_EXPERIMENT_ID")):
            return given
        found = self._client.get_experiment_by_name(name := name or "megarl")
        return found.experiment_id if found else self._client.create_experiment(name)


class Tensorboard:
    """Every start writes the events anew, so none is left of the steps that a resume makes again."""

    run_id = "tensorboard"
    held: int | None = 0

    def __init__(self, config: TrackingConfig, run: Run) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        for earlier in (folder := run.folder / "tensorboard").glob("events.*.megarl"):
            earlier.unlink()
        self._writer = EventFileWriter(str(folder), filename_suffix=".megarl")

    def describe(self) -> None:
        """config.yaml lies beside the events."""

    def send(self, entries: Sequence[Entry]) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        for entry in entries:
            values = [{"tag": name, "simple_value": value} for name, value in _points(entry).items()]
            self._writer.add_event(
                Event(wall_time=entry.timestamp, step=entry.step, summary={"value": values})
            )
        self._writer.flush()

    def end(self, ending: Ending) -> None:
        self._writer.close()


class Wandb:
    """Its own step only counts rows, since it cannot go back. The charts' axis is the metric `step`."""

    def __init__(self, config: TrackingConfig, run: Run) -> None:
        assert config.wandb
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        import wandb

        wandb.teardown()  # of a try that failed
        self.run_id = run.known_id or os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
        # These would describe the sender, not the training.
        unwanted = ("x_disable_meta", "x_disable_stats", "x_disable_machine_info", "disable_git")
        self._run = wandb.init(
            entity=config.wandb.entity,
            project=config.wandb.project or os.environ.get("WANDB_PROJECT", "megarl"),
            dir=os.environ.get("WANDB_DIR", run.folder),
            id=self.run_id,
            name=os.environ.get("WANDB_NAME", run.name),
            config=run.parameters,
            mode="offline" if config.wandb.offline else None,
            resume="allow",
            settings=wandb.Settings(console="off", **dict.fromkeys(unwanted, True)),
        )
        # `log` only queues a row. The server knows how many came, and offline every start has none.
        self._rows = self._run.summary.get("_step", -1) + 1
        self.held: int | None = self._rows
        for earlier in run.folder.glob(f"wandb/offline-run-*-{self.run_id}*"):
            if self._run.offline and not Path(self._run.dir).parent.samefile(earlier):
                shutil.rmtree(earlier)

    def describe(self) -> None:
        self._run.define_metric("*", step_metric="step")

    def send(self, entries: Sequence[Entry]) -> None:
        for entry in entries:
            self._run.log({"step": entry.step, **_points(entry)}, step=self._rows, commit=True)
            self._rows += 1

    def end(self, ending: Ending) -> None:
        self._run.finish(exit_code=int(ending == "FAILED"))


CLIENTS: dict[str, Callable[[TrackingConfig, Run], Client]] = {
    "mlflow": Mlflow,
    "tensorboard": Tensorboard,
    "wandb": Wandb,
}


def mlflow_name(name: str) -> str:
    """`pass@1` becomes `pass_at_1`. Any other name that it refuses gets a checksum, to keep it apart."""
    name = name.replace("@", "_at_")
    parts = (re.sub(r"[^\w.\- :]|^\.*$|^\.\.", "_", part) for part in name.split("/"))
    if (allowed := "/".join(parts)) == name and len(name) <= _LONGEST_MLFLOW_NAME:
        return name
    return f"{allowed[: _LONGEST_MLFLOW_NAME - 9]}_{zlib.crc32(name.encode(errors='replace')):08x}"


def _points(entry: Entry) -> dict[str, float]:
    return {entry.prefix + name: math.nan if value is None else value for name, value in entry.values.items()}
