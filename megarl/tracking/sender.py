"""Sends a run's records to one tracker as they appear, until a line or the end of standard input.

    python -m megarl.tracking.sender TRACKER RUN_DIR TRACKING_CONFIG_AS_JSON

It prints a line for each problem.
"""

import os
import signal
import sys
import threading
import time
from contextlib import suppress
from itertools import batched
from pathlib import Path
from textwrap import shorten
from typing import BinaryIO

from megarl.config.tracking import TrackingConfig
from megarl.runtime.run_folder import read_on
from megarl.runtime.stops import STOP_SIGNALS
from megarl.tracking.clients import CLIENTS
from megarl.tracking.clients.client import Run
from megarl.tracking.ledger import PREFIXES, Entry, Ledger, state_of
from megarl.tracking.parameters import read_parameters, without_secrets

_POLL_SECONDS, _RETRY_SECONDS = 0.5, 10
_BATCH_ENTRIES = 20  # so that a long backlog gets shorter even if each try is cut off


class Records:
    """An open file stays as it is when a resume rewinds the records, since that replaces them."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files: dict[str, BinaryIO] = {}
        self.entries: list[Entry] = []

    def read_on(self) -> None:
        new = []
        for name, prefix in PREFIXES.items():
            if name not in self._files and (self._folder / name).exists():
                self._files[name] = (self._folder / name).open("rb")
            if file := self._files.get(name):
                for record in read_on(file):
                    new.append(
                        Entry(prefix, record.pop("step"), record.pop("timestamp", time.time()), record)
                    )
        self.entries += sorted(new, key=lambda entry: entry.step)


class Sender:
    def __init__(self, tracker: str, folder: Path, config: TrackingConfig) -> None:
        self._tracker, self._folder, self._config = tracker, folder, config
        self._records, self._ended, self._was_stopped = Records(folder), threading.Event(), False
        self._problems = os.dup(1)
        os.dup2(2, 1)  # what a client prints is not a problem

    def run(self) -> None:
        threading.Thread(target=self._await_end, daemon=True).start()
        ledger = None
        while True:
            is_last_try = self._ended.is_set()
            try:
                ledger = ledger or Ledger(self._folder, self._tracker)
                return self._send(ledger)
            except Exception as error:  # each client has its own kinds
                self._report(f"{type(error).__name__}: {error}")
            if is_last_try:
                return
            self._ended.wait(_RETRY_SECONDS)

    def _send(self, ledger: Ledger) -> None:
        folder, records, done = self._folder, self._records, 0
        parameters = read_parameters(folder / "config.yaml")
        run = Run(folder, Path(str(parameters["run.dir"])).absolute().name, ledger.run_id, parameters)
        client = CLIENTS[self._tracker](self._config, run)
        ledger.continue_with(client.run_id, client.held)
        client.describe()
        while True:
            has_ended, state = self._ended.is_set(), state_of(folder, self._tracker, self._config)
            records.read_on()
            for entries in batched(ledger.news(records.entries[done:]), _BATCH_ENTRIES):
                client.send(entries)
                ledger.add(list(entries))
            done = len(records.entries)
            if has_ended:
                break
            self._ended.wait(_POLL_SECONDS)
        client.end("FINISHED" if (folder / "final").exists() else "KILLED" if self._was_stopped else "FAILED")
        ledger.settle(state)

    def _await_end(self) -> None:
        self._was_stopped = os.read(0, 64).strip() == b"stopped"
        self._ended.set()
        time.sleep(seconds := self._config.exit_seconds)
        self._report(f"it was not done {seconds:g} seconds after the run, which is tracking.exit_seconds")
        if os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGKILL)  # with any helper process of the client
        os._exit(1)

    def _report(self, problem: str) -> None:
        with suppress(BrokenPipeError):  # the run was killed
            os.write(self._problems, f"{shorten(without_secrets(problem), 400)}\n".encode(errors="replace"))


if __name__ == "__main__":
    for number in STOP_SIGNALS:  # SLURM signals every process of a job, and there are steps yet to come
        signal.signal(number, signal.SIG_IGN)
    Sender(sys.argv[1], Path(sys.argv[2]), TrackingConfig.model_validate_json(sys.argv[3])).run()
