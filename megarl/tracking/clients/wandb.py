"""Weights & Biases."""

import os
import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path

from megarl.config.tracking import TrackingConfig
from megarl.tracking.clients.client import Ending, Run, points
from megarl.tracking.ledger import Entry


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
            self._run.log({"step": entry.step, **points(entry)}, step=self._rows, commit=True)
            self._rows += 1

    def end(self, ending: Ending) -> None:
        self._run.finish(exit_code=int(ending == "FAILED"))
