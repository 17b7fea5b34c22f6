"""Requests to stop, each heard by a process of its own."""

import math
import os
import subprocess
import sys

import pytest

from megarl.algorithms.controllers import adapted_kl_coef
from megarl.runtime.stops import stop_time

LISTEN = """
import os, signal, time
from megarl.runtime.placement import allow_many_files
from megarl.runtime.pulse import PULSE
from megarl.runtime.stops import listen_for_stops
allow_many_files()
held = [os.dup(0) for _ in range(1100)]  # as the sockets of a large job
listen_for_stops(300)
time.sleep(0.1)
{action}
deadline = time.time() + 10
while not PULSE.stop and time.time() < deadline:
    time.sleep(0.01)
print(PULSE.stop.reason)
"""


def python(source, prefix=(), **options):
    command = [*prefix, sys.executable, "-c", source]
    return subprocess.run(command, stdin=subprocess.DEVNULL, text=True, timeout=60, **options)


@pytest.mark.parametrize(
    ("prefix", "action", "status", "reason"),
    [
        ([], "open(os.environ['MEGARL_STOP_FILE'], 'w')", 0, "the batch script\n"),
        (["SLURM_JOB_END_TIME=1"], "", 0, "the job's time limit\n"),
        ([], "signal.raise_signal(signal.SIGHUP)", 0, "SIGHUP\n"),
        (
            ["nohup"],
            "signal.raise_signal(signal.SIGHUP); signal.raise_signal(signal.SIGUSR1)",
            0,
            "SIGUSR1\n",
        ),
        ([], "signal.raise_signal(signal.SIGTERM); signal.raise_signal(signal.SIGTERM)", 0, "SIGTERM\n"),
        ([], "signal.raise_signal(signal.SIGINT); signal.raise_signal(signal.SIGTERM)", -15, ""),
    ],
)
def test_a_stop_is_heard(tmp_path, prefix, action, status, reason):
    environment = os.environ | {"MEGARL_STOP_FILE": str(tmp_path / "stop")}
    defaults = ["env", "--default-signal"]  # whatever this test was started with
    result = python(LISTEN.format(action=action), defaults + prefix, env=environment, capture_output=True)
    assert (result.returncode, result.stdout) == (status, reason)


def test_a_short_job_still_trains():
    assert (stop_time(7200, 0, 300), stop_time(200, 0, 300)) == (6900, 150)


def test_a_run_goes_on_when_its_output_is_closed(tmp_path):
    reader, writer = os.pipe()
    os.close(reader)
    source = f"""
import pathlib
from megarl.tracking.terminal import take_terminal
with take_terminal(pathlib.Path({str(tmp_path / "log")!r}), speaks=True) as terminal:
    terminal.say("step 1")
    terminal.say("step 2")
    print("saved")
"""
    assert python(source, stdout=writer).returncode == 0
    assert (tmp_path / "log").read_text() == "saved\n"


def test_a_kl_that_is_not_finite_leaves_the_coefficient_alone():
    assert adapted_kl_coef(0.1, math.nan, 1, 8, 100) == 0.1
