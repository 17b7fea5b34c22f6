"""What a tracker has been sent of a run, from which follows what it lacks."""

import fcntl
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from megarl.config.tracking import TrackingConfig

PREFIXES = {"metrics.jsonl": "", "eval.jsonl": "eval/"}
_OF_THE_MACHINE = ("timestamp", "time/", "throughput/", "memory/", "cache/")


class Entry(NamedTuple):
    """Some or all of the values in one line of a run's records."""

    prefix: str
    step: int
    timestamp: float
    values: dict[str, float | None]


def repeats(name: str) -> bool:
    """Whether a metric comes out the same when a step is made again."""
    return not name.startswith(_OF_THE_MACHINE)


def ledger_path(folder: Path, tracker: str) -> Path:
    return folder / "trackers" / f"{tracker}.jsonl"


def state_of(folder: Path, tracker: str, config: TrackingConfig) -> list[Any]:
    """Changes whenever there may be something new to send."""
    sizes = [path.stat().st_size if (path := folder / name).exists() else 0 for name in PREFIXES]
    return [config.model_dump()[tracker], (folder / "final").exists(), *sizes]


def is_settled(folder: Path, tracker: str, config: TrackingConfig) -> bool:
    path, last_line = ledger_path(folder, tracker), _line("settled", state_of(folder, tracker, config))
    return path.exists() and path.read_bytes().endswith(last_line)


class Ledger:
    """It waits for an earlier sender to end, and keeps to its file even if a new attempt moves that."""

    def __init__(self, folder: Path, tracker: str) -> None:
        (path := ledger_path(folder, tracker)).parent.mkdir(exist_ok=True)
        self._file = path.open("a+b")
        fcntl.flock(self._file, fcntl.LOCK_EX)
        self._file.seek(0)
        *whole, torn = self._file.read().split(b"\n")
        self._file.truncate(self._file.tell() - len(torn))
        lines = [json.loads(line) for line in whole]
        self.run_id: str | None = next((content for kind, content in lines if kind == "run"), None)
        self._entries = [Entry(*content) for kind, content in lines if kind == "sent"]
        self._values: dict[tuple[str, int], dict[str, float | None]] = {}

    def continue_with(self, run_id: str, held: int | None) -> None:
        """`held` is how many entries that run of the tracker says it has, or None for all that were sent."""
        entries = self._entries[:held] if run_id == self.run_id else []
        if run_id != self.run_id or len(entries) < len(self._entries):
            self._file.truncate(0)
            self._write([_line("run", run_id), *(_line("sent", entry) for entry in entries)])
        self.run_id, self._entries, self._values = run_id, [], {}
        self._remember(entries)

    def news(self, entries: Iterable[Entry]) -> list[Entry]:
        """A point cannot be taken back, so of a step made again, only results that changed are sent."""
        news = []
        for entry in entries:
            if (sent := self._values.get((entry.prefix, entry.step))) is not None:
                changed = entry.values.items() - sent.items()
                entry = entry._replace(values={name: value for name, value in changed if repeats(name)})
            news += [entry] if entry.values else []
        return news

    def add(self, entries: list[Entry]) -> None:
        self._write(_line("sent", entry) for entry in entries)
        self._remember(entries)

    def settle(self, state: list[Any]) -> None:
        self._write([_line("settled", state)])

    def _remember(self, entries: list[Entry]) -> None:
        self._entries += entries
        for entry in entries:
            self._values.setdefault((entry.prefix, entry.step), {}).update(entry.values)

    def _write(self, lines: Iterable[bytes]) -> None:
        self._file.writelines(lines)
        self._file.flush()


def _line(kind: str, content: Any) -> bytes:
    return json.dumps([kind, content]).encode() + b"\n"
