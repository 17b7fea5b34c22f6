"""Keeps many calls of an async reward function under way in each of its processes."""

import threading
from concurrent.futures import Future
from contextlib import suppress
from itertools import count
from queue import Empty, SimpleQueue

from megarl.config.rewards import PythonRewardConfig
from megarl.rewards.reward import Score
from megarl.rewards.signatures import Call
from megarl.rewards.user_function import Outcome, advance, run_alone
from megarl.rewards.workers import Workers

type _Entry = tuple[Call, Future[list[Score]]]


class Overlap:
    def __init__(self, config: PythonRewardConfig, pools: list[Workers]) -> None:
        """Each pool has one process, since only the process that started a call can finish it."""
        self._config, self._keys, self._pools = config, count(), len(pools)
        self._waiting: SimpleQueue[_Entry | None] = SimpleQueue()
        for pool in pools:
            threading.Thread(target=self._drive, args=(pool,), daemon=True).start()

    def submit(self, call: Call) -> Future[list[Score]]:
        future: Future[list[Score]] = Future()
        self._waiting.put((call, future))
        return future

    def close(self) -> None:
        for _ in range(self._pools):
            self._waiting.put(None)

    def _drive(self, pool: Workers) -> None:
        running: dict[int, _Entry] = {}
        while True:
            new: dict[int, Call] = {}
            with suppress(Empty):
                while len(running) < self._config.max_concurrent:
                    if not (entry := self._waiting.get(block=not running)):
                        return
                    running[key := next(self._keys)], new[key] = entry, entry[0]
            for key, outcome in self._advance(pool, new, running).items():
                _, future = running.pop(key)
                if isinstance(outcome, Exception):
                    future.set_exception(outcome)
                else:
                    future.set_result(outcome)

    def _advance(self, pool: Workers, new: dict[int, Call], running: dict[int, _Entry]) -> dict[int, Outcome]:
        try:
            return pool.submit(advance, self._config, new).result()
        except Exception as error:
            if len(running) == 1:
                return dict.fromkeys(running, error)
        # One call blocked the event loop or ended the process. Only that one should answer for it.
        return {key: self._run_alone(pool, call) for key, (call, _) in running.items()}

    def _run_alone(self, pool: Workers, call: Call) -> Outcome:
        try:
            return pool.submit(run_alone, self._config, call).result()
        except Exception as error:
            return error
