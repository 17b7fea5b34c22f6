"""Runs a command in a child, since training patches torch, takes signals and redirects descriptors."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from tempfile import TemporaryFile

from megarl.errors import UserError
from megarl.runtime.placement import CALL_VARIABLE, under_torchrun
from megarl.runtime.stops import STOP_SIGNALS
from megarl.user_code import BEING_IMPORTED

GUARD = 'if __name__ == "__main__":'
_PR_SET_PDEATHSIG = 1
_calls: Counter[str] = Counter()


def run_command(arguments: Sequence[str], capture: bool = False) -> str:
    """Returns the standard output, if it is to `capture` that."""
    if importing := BEING_IMPORTED.get():
        raise UserError(f"{importing} calls megarl as it is imported. Put that call under `{GUARD}`.")
    _calls[command := arguments[0]] += 1
    print(end="", flush=True)  # so that the caller's output comes first
    heard: list[int] = []
    with TemporaryFile("w+", errors="replace") as output, TemporaryFile("w+", errors="replace") as errors:
        # In a session of its own it hears each signal once, from here. A second Ctrl-C would skip the save.
        child = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, *arguments],
            stdout=output if capture else None,
            stderr=errors,
            env=os.environ | {CALL_VARIABLE: f"{command}-{_calls[command]}"},
            start_new_session=True,
        )

        def forward(number: int, _: object) -> None:
            heard.append(number)
            child.send_signal(number)

        with _handling_stops(forward):
            status = child.wait()
            errors.seek(0)
            before, _, message = f"\n{errors.read()}".partition("\nError: ")
            if message and (heard or under_torchrun()):  # this process may be ended before it can show it
                print(f"Error: {message}", end="", file=sys.stderr, flush=True)
        output.seek(0)
        printed = output.read()
    if heard:
        signal.raise_signal(heard[0])  # the run is saved, and now the caller's own handling applies
    if status == 2:
        raise UserError((message or before).strip() or "Another rank found a mistake, and says which.")
    if status:
        raise RuntimeError(f"megarl {command} ended with status {status}.\n{(message or before).strip()}")
    print(before[1:], end="", file=sys.stderr)
    return printed


@contextmanager
def _handling_stops(handler: Callable[[int, object], None]) -> Iterator[None]:
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, own in earlier.items():
            signal.signal(number, own or signal.SIG_DFL)


if __name__ == "__main__":
    from megarl.cli import main

    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGTERM)  # if the caller is killed, save and stop
    main()
