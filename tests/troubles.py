"""A user's filter that keeps every rollout, and on one rank makes the trouble that TROUBLE names.

TROUBLE is "KIND RANK STEP". The filter runs after a step's grading and before its update.
"""

import os
import signal
import time

import numpy as np


def trouble(rollouts):
    kind, rank, step = os.environ.get("TROUBLE", "none -1 0").split()
    if (rollouts.peers.rank, rollouts.version + 1) == (int(rank), int(step)):
        time.sleep(1.5)  # so that a heartbeat has told of this phase
        KINDS[kind]()
    return np.random.random(len(rollouts)) < 0.9  # so that a resume must restore the global generators


def _signal_during_next_generation():
    """From inside the engine's loop, and to this rank alone."""
    from megarl.runtime.pulse import PULSE, Phase

    def tick():
        PULSE.ticks += 1
        if PULSE.phase == Phase.GENERATE and not PULSE.stop:
            os.kill(os.getpid(), signal.SIGUSR1)

    PULSE.tick = tick


def _signal_torchrun_and_save_slowly():
    from megarl.checkpoints import writer

    publish = writer.publish
    writer.publish = lambda path: (time.sleep(40), publish(path))
    os.kill(os.getppid(), signal.SIGUSR1)
    time.sleep(2)


KINDS = {
    "slow": lambda: time.sleep(15),
    "hang": lambda: time.sleep(300),
    "raise": lambda: 1 / 0,
    "bug": lambda: setattr(__import__("megarl.learner").learner, "mini_batches", None),
    "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "freeze": lambda: os.kill(os.getpid(), signal.SIGSTOP),
    "interrupt": lambda: os.kill(os.getpid(), signal.SIGINT),
    "terminate": lambda: os.kill(os.getpid(), signal.SIGTERM),
    "signal-in-generation": _signal_during_next_generation,
    "slow-save": _signal_torchrun_and_save_slowly,
}
