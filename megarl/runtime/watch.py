"""Ends the whole job, with one message, when a rank fails, dies, freezes or makes no progress.

Each rank posts a heartbeat in torchrun's store and watches the next rank's. Time is counted in beats of the
watcher, so a job that is suspended as a whole finds nothing wrong when it goes on.
"""

import faulthandler
import json
import math
import os
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import count
from typing import NoReturn

import torch.distributed as dist

from megarl.config.schema import RunConfig
from megarl.errors import UserError
from megarl.runtime.placement import Placement, is_first_to_fail, under_torchrun
from megarl.runtime.pulse import PULSE, Phase, Stop
from megarl.runtime.store import job_store

_BEAT_SECONDS = 0.5
_SILENCE_AT_START = 300  # loading a library from a shared file system holds the interpreter's lock
_SILENCE_AFTER_ALARM = 5
_EXIT_SECONDS = 120
# Every reward has a deadline of its own. Start-up and saves have long stretches inside libraries.
_PATIENCE = {Phase.GRADE: math.inf, Phase.START: 4, Phase.SAVE: 4}


class _Stillness:
    def __init__(self) -> None:
        self._value: object = None
        self._beats = 0

    def seconds(self, value: object) -> float:
        """For how long the value has been the same. Call it once per beat."""
        self._value, self._beats = value, self._beats + 1 if value == self._value else 0
        return self._beats * _BEAT_SECONDS


class Watch:
    def __init__(self, config: RunConfig, placement: Placement, complain: Callable[[str], None]) -> None:
        self._config, self._rank, self._size = config, placement.rank, placement.size
        self._complain = complain
        self.before_hard_exit: Callable[[], None] = lambda: None  # it must take a bounded time
        self._name = f"Rank {placement.rank} on {socket.gethostname()}"
        self._store = job_store(placement)
        self._silence, self._stall = _Stillness(), _Stillness()
        self._beats = 0
        self._has_failed = False
        self._closed = threading.Event()
        for target in (self._beat_forever, self._mind_torchrun):
            threading.Thread(target=target, daemon=True).start()

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Turns an exception into the job's one message, and into an exit on every rank."""
        try:
            yield
        except UserError as error:
            raise SystemExit(self._fail(str(error), 2)) from None
        except Exception as error:
            traceback.print_exc()  # to this rank's log
            if isinstance(error, RuntimeError) and self._size > 1:
                # A collective fails like this when a peer is gone, and then that peer is the news.
                with suppress(dist.DistError):
                    self._store.set("alarm", "")
                time.sleep(_SILENCE_AFTER_ALARM + 3)
            message = f"{self._name} failed during {PULSE.phase}.\n{traceback.format_exc().rstrip()}"
            raise SystemExit(self._fail(message, 1)) from None

    def close(self, status: int) -> None:
        """Call it once all ranks have done their work. Shutting libraries down can hang too."""
        self._closed.set()
        self._exit_later(_EXIT_SECONDS, status)

    def _fail(self, message: str, status: int) -> int:
        """Returns the exit status of the job's first failure."""
        self._has_failed = True
        self._exit_later(_SILENCE_AFTER_ALARM * 4, status)
        try:
            if self._store.add("failures", 1) == 1:
                self._complain(message)
                self._store.set("status", str(status))
            self._store.wait(["status"], timedelta(seconds=_SILENCE_AFTER_ALARM))
            return int(self._store.get("status"))
        except dist.DistError:
            self._lose_torchrun()

    def _beat_forever(self) -> None:
        with suppress(dist.DistError):  # the other thread sees the beats end
            for self._beats in count():
                if problem := self._beat():
                    self._end(self._fail(problem, 1))
                if self._closed.wait(_BEAT_SECONDS):
                    return

    def _beat(self) -> str | None:
        """Returns what is wrong."""
        store, config = self._store, self._config
        store.set(f"beat/{self._rank}", json.dumps([self._name, PULSE.phase, self._beats]))
        if (status := self._read("status")) and not self._has_failed:
            self._end(int(status))
        if PULSE.stop:
            store.set("stop", json.dumps(PULSE.stop))
        elif stop := self._read("stop"):
            PULSE.stop = Stop(*json.loads(stop))
        if self._has_failed:
            return None

        watched = (self._rank + 1) % self._size
        beat = self._read(f"beat/{watched}")
        name, phase, _ = json.loads(beat) if beat else (f"Rank {watched}", Phase.START, 0)
        limit = max(config.silence_seconds, _SILENCE_AT_START if phase == Phase.START else 0)
        silence = self._silence.seconds(beat)
        if silence > limit or (silence > _SILENCE_AFTER_ALARM and store.check(["alarm"])):
            return f"{name} died or froze during {phase}. Its output is in {config.dir / 'logs'}."

        # A waiting rank counts as moving while any other is at work. Those answer for themselves.
        is_waiting = PULSE.is_waiting
        work = store.add("work", 0 if is_waiting else 1)
        minutes = config.stall_minutes * (1 if is_waiting else _PATIENCE.get(PULSE.phase, 1))
        if self._stall.seconds((PULSE.ticks, work if is_waiting else None)) > minutes * 60:
            return (
                f"{self._name} made no progress during {PULSE.phase} for {minutes:g} minutes. Every rank's "
                f"stack is in {config.dir / 'logs'}. If it was only slow, raise run.stall_minutes."
            )
        return None

    def _read(self, key: str) -> bytes | None:
        return self._store.get(key) if self._store.check([key]) else None

    def _mind_torchrun(self) -> None:
        """In a thread of its own, since a call to a frozen store never returns."""
        parent, beats = os.getppid(), _Stillness()
        while not self._closed.wait(_BEAT_SECONDS):
            if under_torchrun() and os.getppid() != parent:
                self._end(1)
            # Longer than the ranks' limit, so that their message comes first if there is one.
            if beats.seconds(self._beats) > self._config.silence_seconds + _SILENCE_AFTER_ALARM:
                self._lose_torchrun()

    def _lose_torchrun(self) -> NoReturn:
        if is_first_to_fail():
            first_node = os.environ.get("MASTER_ADDR")
            self._complain(f"{self._name} lost rank 0's node, {first_node}, during {PULSE.phase}.")
        self._end(1)

    def _end(self, status: int) -> NoReturn:
        """The main thread may be in a collective that never returns."""
        faulthandler.dump_traceback()
        self._exit(status)

    def _exit_later(self, seconds: float, status: int) -> None:
        timer = threading.Timer(seconds, self._exit, [status])
        timer.daemon = True
        timer.start()

    def _exit(self, status: int) -> NoReturn:
        self._closed.set()
        try:
            self.before_hard_exit()
        finally:
            os._exit(status)
