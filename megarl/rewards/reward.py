"""What the grader needs of a reward."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from megarl.records import Group

type Extra = float | str | None


class Score(NamedTuple):
    value: float | None  # None: this reward does not apply to the row
    status: str | None = None
    extras: dict[str, Extra] | None = None  # what else a user's function returned or logged
    per_token: list[float] | None = None  # of a dense reward, whose value is their sum
    feedback: str = ""  # for people, since it may quote an expected value


# The rollout's true reward is unknown, which must not be taken for 0.
PAST_DEADLINE = Score(None, "past_deadline")


class Reward(Protocol):
    def submit(self, group: Group) -> Callable[[], list[Score]]:
        """Starts the work without blocking. The function that it returns waits for a score per rollout."""

    def close(self) -> None: ...
