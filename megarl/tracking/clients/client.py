"""The few calls that a sender makes. Making a client opens or resumes the tracker's run."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol

from megarl.tracking.ledger import Entry

type Ending = Literal["FINISHED", "KILLED", "FAILED"]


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


def points(entry: Entry) -> dict[str, float]:
    return {entry.prefix + name: math.nan if value is None else value for name, value in entry.values.items()}
