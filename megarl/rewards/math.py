"""1 if a completion's final answer equals its row's, else 0."""

from collections.abc import Callable

from pebble import ProcessExpired

from megarl.config.rewards import MathRewardConfig
from megarl.records import Group
from megarl.rewards.answers import after_thinking, final_answer
from megarl.rewards.equality import are_equal
from megarl.rewards.reward import PAST_DEADLINE, Score
from megarl.rewards.workers import Workers


class MathReward:
    """Compares in worker processes, since some expressions take without end to evaluate."""

    def __init__(self, config: MathRewardConfig) -> None:
        self._workers = Workers("math", config.workers, config.timeout, warm_up=(are_equal, "1", "2"))
        # Workers that cannot start must not look like answers that are too large.
        self._workers.result(self._workers.submit(are_equal, "1", "2"), origin=None)

    def submit(self, group: Group) -> Callable[[], list[Score]]:
        task = group.draw.task
        if task.answer is None:
            return lambda: [Score(None)] * len(group.rollouts)
        answers = [
            final_answer(after_thinking(rollout.text, task.starts_thinking)) for rollout in group.rollouts
        ]
        calls = {
            answer: self._workers.submit(are_equal, task.answer, answer) for answer in {*answers} if answer
        }

        def score(answer: str | None) -> Score:
            if answer is None:
                return Score(0.0, "no_answer")
            try:
                is_right = calls[answer].result()
            except (TimeoutError, ProcessExpired):  # a huge power runs out of time, or of memory first
                return PAST_DEADLINE
            return Score(1.0, "passed") if is_right else Score(0.0, "wrong_answer")

        return lambda: list(map(score, answers))

    def close(self) -> None:
        self._workers.close()
