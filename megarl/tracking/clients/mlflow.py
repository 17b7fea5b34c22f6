"""MLflow."""

import os
import re
import zlib
from collections.abc import Sequence
from typing import Any

from megarl.config.tracking import TrackingConfig
from megarl.tracking.clients.client import Ending, Run, points
from megarl.tracking.ledger import Entry

_LONGEST_NAME = 250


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
            for name, value in points(entry).items()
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


def mlflow_name(name: str) -> str:
    """`pass@1` becomes `pass_at_1`. Any other name that it refuses gets a checksum, to keep it apart."""
    name = name.replace("@", "_at_")
    parts = (re.sub(r"[^\w.\- :]|^\.*$|^\.\.", "_", part) for part in name.split("/"))
    if (allowed := "/".join(parts)) == name and len(name) <= _LONGEST_NAME:
        return name
    return f"{allowed[: _LONGEST_NAME - 9]}_{zlib.crc32(name.encode(errors='replace')):08x}"
