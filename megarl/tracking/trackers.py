"""Starts and ends a sender for each tracker.

A sender is a process that follows the run's records. So a client that is slow, hangs or crashes cannot touch
training, and the last steps are sent even if training is killed.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from megarl.config.tracking import TRACKERS, TrackingConfig
from megarl.errors import UserError
from megarl.tracking.ledger import is_settled, ledger_path


def check_trackers(config: TrackingConfig) -> None:
    """Contacts none of them, since one that is down must not keep a run from starting."""
    for name in config.trackers:
        if not ((spec := find_spec(name)) and spec.origin):  # a mere folder of that name has no origin
            raise UserError(
                f"tracking.{name} is set, but {name} is not installed. Install megarl with its `{name}` "
                f"extra, as `megarl[{name}]`."
            )
    if config.mlflow and not (config.mlflow.uri or os.environ.get("MLFLOW_TRACKING_URI")):
        raise UserError("tracking.mlflow needs a server. Set tracking.mlflow.uri or MLFLOW_TRACKING_URI.")


def catch_up(config: TrackingConfig, folder: Path, say: Callable[[str], None]) -> None:
    """Sends what the trackers lack of a run that is over."""
    check_trackers(config)
    trackers = Trackers(config, say)
    for name in config.trackers:
        if not is_settled(folder, name, config):
            trackers.start(name, folder, follows=False)
    trackers.close()


class Trackers:
    def __init__(self, config: TrackingConfig, say: Callable[[str], None]) -> None:
        self._config, self._say = config, say
        self._senders: list[tuple[subprocess.Popen[bytes], threading.Thread]] = []
        self._reported: set[str] = set()

    def follow(self, folder: Path, earlier_attempt: Path | None) -> None:
        for name in self._config.trackers:
            self.start(name, folder, follows=True)
            was_tracked = earlier_attempt and ledger_path(earlier_attempt, name).exists()
            if earlier_attempt and was_tracked and not is_settled(earlier_attempt, name, self._config):
                self.start(name, earlier_attempt, follows=False)

    def start(self, name: str, folder: Path, follows: bool) -> None:
        sender = subprocess.Popen(
            [sys.executable, "-m", "megarl.tracking.sender", name, folder, self._config.model_dump_json()],
            bufsize=0,
            stdin=subprocess.PIPE if follows else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # clients print addresses with their passwords
            start_new_session=True,  # torchrun and Ctrl-C signal a rank's whole process group
        )
        listener = threading.Thread(target=self._listen, args=(name, sender), daemon=True)
        listener.start()
        self._senders.append((sender, listener))

    def close(self, stopped: bool = False) -> None:
        """Waits for the last records to be sent, for a bounded time. Any thread may call it, and again."""
        for sender, _ in self._senders:
            if sender.stdin:
                with suppress(OSError, ValueError), sender.stdin:
                    sender.stdin.write(b"stopped\n" if stopped else b"\n")
        for _, listener in self._senders:
            listener.join(self._config.exit_seconds + 5)  # a sender keeps that limit itself

    def _listen(self, name: str, sender: subprocess.Popen[bytes]) -> None:
        assert sender.stdout
        with sender.stdout:
            for line in sender.stdout:
                self._report(name, line.decode(errors="replace").strip())
        if status := sender.wait():
            self._report(name, f"its sender ended with status {status}")

    def _report(self, name: str, problem: str) -> None:
        if name not in self._reported:
            self._reported.add(name)
            self._say(
                f"Warning: cannot send metrics to {TRACKERS[name]}: {problem}\n  The run folder has them "
                "all. What is still missing when the run ends is sent by the same command, run again."
            )
