"""A user's reward function, with verl's or TRL's signature."""

from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from megarl.config.rewards import PythonRewardConfig
from megarl.records import Group
from megarl.rewards.overlap import Overlap
from megarl.rewards.reward import PAST_DEADLINE, Score
from megarl.rewards.signatures import Call, TrainerState, trl_calls, verl_batch_calls, verl_calls
from megarl.rewards.user_function import load, run_alone
from megarl.rewards.workers import Workers


class PythonReward:
    def __init__(self, config: PythonRewardConfig, state: TrainerState) -> None:
        self._state = state
        with ExitStack() as started:

            def start(processes: int) -> Workers:
                workers = Workers(config.function, processes, config.timeout, warm_up=(load, config))
                started.callback(workers.close)
                return workers

            self._workers = start(config.workers)
            self._signature, is_async = self._workers.result(self._workers.submit(load, config), origin=None)
            self._start: Callable[[Call], Future[list[Score]]]
            self._start = partial(self._workers.submit, run_alone, config)
            if is_async:
                pools = [self._workers]
                if config.workers > 1:  # Overlap needs a pool for each process
                    started.close()
                    pools = [start(1) for _ in range(config.workers)]
                started.callback((overlap := Overlap(config, pools)).close)
                self._start = overlap.submit
            self._started = started.pop_all()

    def submit(self, group: Group) -> Callable[[], list[Score]]:
        calls = [(self._start(call), len(call.lengths)) for call in self._calls(group)]

        def wait() -> list[Score]:
            scores: list[Score] = []
            for future, completions in calls:
                try:
                    scores += self._workers.result(future, group.draw.task.origin)
                except TimeoutError:
                    scores += [PAST_DEADLINE] * completions
            return scores

        return wait

    def _calls(self, group: Group) -> list[Call]:
        if self._signature != "trl":
            return verl_calls(group) if self._signature == "verl" else verl_batch_calls(group)
        # A group is graded as its last token is sampled. Unlike a counter, this holds after a resume too.
        step = max((version for rollout in group.rollouts for version in rollout.versions[-1:]), default=0)
        return trl_calls(group, replace(self._state, global_step=step))

    def close(self) -> None:
        self._started.close()
