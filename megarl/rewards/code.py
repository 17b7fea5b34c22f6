"""Rewards a completion's program for passing its row's tests."""

import re
from collections.abc import Callable

from megarl.config.code_reward import CodeRewardConfig
from megarl.records import Group
from megarl.rewards.reward import Score
from megarl.sandbox import Pool
from megarl.sandbox.marking import start_marking
from megarl.sandbox.verdict import Verdict

_FEEDBACK_LENGTH = 400
# As in <function f at 0x7f3a>. It would make two runs' records differ.
_ADDRESS = re.compile(r" at 0x[0-9a-f]*")


class CodeReward:
    def __init__(self, config: CodeRewardConfig, pool: Pool) -> None:
        self._config, self._pool = config, pool

    def submit(self, group: Group) -> Callable[[], list[Score]]:
        task = group.draw.task
        if task.suite is None:
            return lambda: [Score(None)] * len(group.rollouts)
        waits = [
            start_marking(
                self._pool, self._config, task.suite, rollout.text, task.continued_text, group.draw.number
            )
            for rollout in group.rollouts
        ]
        return lambda: [_score(*wait()) for wait in waits]

    def close(self) -> None:
        """The pool is the grader's."""


def _score(reward: float, verdict: Verdict) -> Score:
    return Score(reward, str(verdict.status), feedback=_ADDRESS.sub("", verdict.detail)[:_FEEDBACK_LENGTH])
