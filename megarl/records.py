"""What flows through a step: Task -> Group of Rollouts -> Sample."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import numpy as np

    from megarl.sandbox import Suite

type Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Task:
    """One row of a data file, ready to be asked."""

    index: int  # the row's number from 0, counted through all of `data.train`
    origin: str  # file and line, for messages
    prompt: str | Messages
    prompt_ids: list[int]
    columns: dict[str, Any]
    suite: Suite | None = None
    answer: str | None = None
    given_ids: list[int] = field(default_factory=list)  # a completion for the cross-entropy term
    starts_thinking: bool = False  # the prompt ends in an open <think>

    @property
    def continued_text(self) -> str:
        """What a completion goes on from, as far as that decides which part of it is the program."""
        return self.prompt if isinstance(self.prompt, str) else "<think>" if self.starts_thinking else ""


@dataclass(frozen=True)
class Draw:
    """One occasion on which a task is asked. Sample i is drawn with `seed + i`."""

    number: int
    task: Task
    seed: int


class Completion(NamedTuple):
    """What an engine sampled for one context."""

    ids: list[int]
    logprobs: list[float]
    versions: list[int]
    finish_reason: str  # empty if it was interrupted


@dataclass
class Rollout:
    """One completion. The ids are the truth: the text is for rewards and people, and is never tokenised."""

    completion_ids: list[int]  # those that the model sampled, over all turns
    logprobs: list[float]
    versions: list[int]  # per token, how many steps the weights that sampled it had been trained
    finish_reason: str  # "stop" or "length"
    text: str = ""
    reward: float | None = None  # None keeps the rollout out of the loss and its denominators
    token_rewards: list[float] | None = None  # the part of the reward that was given per token
    scores: dict[str, float] = field(default_factory=dict)  # each reward's value, before weighting
    statuses: dict[str, str] = field(default_factory=dict)
    feedback: dict[str, str] = field(default_factory=dict)  # why a reward's tests failed
    # Ids from a pipeline, each run after that many of `completion_ids`. They carry no loss.
    inserted: list[tuple[int, list[int]]] = field(default_factory=list)
    # What else users' reward functions returned or logged, as REWARD/NAME. It never affects training.
    extras: dict[str, float | str | None] = field(default_factory=dict)
    branch: int = 0  # its place among the rollouts that a pipeline made of one sample

    @property
    def passed(self) -> bool:
        """By the code and math rewards' verdicts, else by users' own. Bonuses and weights do not count."""
        if self.statuses:
            return all(status == "passed" for status in self.statuses.values())
        scores = [score for name, score in self.scores.items() if name not in ("format", "overlong")]
        return bool(scores) and min(scores) >= 1

    @property
    def length(self) -> int:
        """All tokens after the prompt."""
        return len(self.completion_ids) + sum(len(ids) for _, ids in self.inserted)


@dataclass
class Group:
    """All the rollouts of one draw."""

    draw: Draw
    rollouts: list[Rollout]


@dataclass(frozen=True)
class Sample:
    """A sequence as the models need it."""

    group: int
    ids: np.ndarray  # prompt and completion
    loss_mask: np.ndarray  # per id; never set on the first, which nothing predicts
    per_token: dict[str, np.ndarray]  # what is known of each id that carries loss

    @classmethod
    def of(
        cls,
        draw: Draw,
        completion_ids: list[int],
        inserted: Sequence[tuple[int, list[int]]] = (),
        **per_token: Sequence[float],
    ) -> Sample:
        import numpy as np  # not at the top, which the command line's start would wait for

        given = [(0, draw.task.prompt_ids), *inserted]
        places = np.repeat([place for place, _ in given], [len(ids) for _, ids in given])
        ids = np.insert(np.array(completion_ids, np.int32), places, np.concatenate([ids for _, ids in given]))
        loss_mask = np.insert(np.ones(len(completion_ids), bool), places, False)
        return cls(
            draw.number, ids, loss_mask, {name: np.array(values) for name, values in per_token.items()}
        )
