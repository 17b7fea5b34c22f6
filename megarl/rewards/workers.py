"""Processes in which a reward overlaps generation, and can be ended at its deadline."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from typing import Any, NoReturn

import psutil
from pebble import ProcessExpired, ProcessPool

from megarl.errors import UserError


class Workers:
    def __init__(self, name: str, processes: int, timeout: float, warm_up: tuple[Any, ...]) -> None:
        """Each process first calls `warm_up`, a function and its arguments, so imports are not timed."""
        self._name, self._timeout = name, timeout
        # A fork would copy the trainer's threads and GPU state.
        spawn = multiprocessing.get_context("spawn")
        self._pool = ProcessPool(processes, initializer=_start, initargs=list(warm_up), context=spawn)

    def submit(self, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
        return self._pool.schedule(function, list(arguments), timeout=self._timeout)

    def result(self, call: Future[Any], origin: str | None) -> Any:
        """Raises TimeoutError if the call passed its deadline."""
        try:
            return call.result()
        except (UserError, ProcessExpired, BrokenProcessPool) as error:
            where = f"on {origin}" if origin else "to load"
            raise UserError(f"The reward {self._name} failed {where}: {error}") from None

    def close(self) -> None:
        self._pool.stop()
        self._pool.join()


def _start(warm_up: Callable[..., Any], *arguments: Any) -> None:
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    signal.signal(signal.SIGTERM, _exit_with_children)
    os.register_at_fork(after_in_child=lambda: signal.signal(signal.SIGTERM, signal.SIG_DFL))
    # Users' functions time their own work in child processes, and often give those a closure to run.
    multiprocessing.set_start_method("fork", force=True)
    with suppress(UserError):  # it comes up again in the first call, where it can be reported
        warm_up(*arguments)


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    _exit_with_children()


def _exit_with_children(*_: object) -> NoReturn:
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            child.kill()
    os._exit(1)
