"""torchrun, set so that ranks can save on a signal, and quiet, since a failing rank says why itself.

`python -m megarl.runtime.launcher` takes torchrun's arguments.
"""

import logging
import os
import signal
import sys
from collections.abc import Sequence
from tempfile import TemporaryDirectory

from megarl.errors import UserError
from megarl.platform.device import core_count, gpu_count
from megarl.runtime.placement import allow_many_files
from megarl.runtime.stops import STOP_SIGNALS


def process_count(fewest: int, exact: bool) -> int:
    """On CPUs, the fewest that the layout needs. With GPUs, as many of them as it can use."""
    gpus = gpu_count()
    if 0 < gpus < fewest:
        raise UserError(
            f"The layout needs {fewest} GPUs, and this machine has {gpus}. "
            "Lower the parallel sizes, or start torchrun on several nodes."
        )
    return fewest if exact or not gpus else gpus - gpus % fewest


def launch(arguments: Sequence[str], processes: int) -> int:
    """Runs `megarl ARGUMENTS` on that many ranks of this machine."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(core_count() // processes, 1)))
    here = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]
    return torchrun([*here, "-m", "megarl", *arguments])


def torchrun(arguments: Sequence[str]) -> int:
    """Returns the exit status of the first rank that fails."""
    from torch.distributed.elastic.multiprocessing.api import SignalException
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.run import parse_args, run

    os.environ["TORCH_ELASTIC_SHUTDOWN_TIMEOUT"] = "3600"  # or a save would get 30 seconds
    signals = ",".join(number.name for number in (*STOP_SIGNALS, signal.SIGQUIT))
    signal.signal(
        signal.SIGTSTP, signal.SIG_IGN
    )  # Ctrl-Z would halt the heartbeats' store, and not the ranks
    allow_many_files()
    logging.disable(logging.CRITICAL)
    with TemporaryDirectory(prefix="megarl-") as scratch:
        try:
            run(parse_args([f"--log-dir={scratch}", f"--signals-to-handle={signals}", *arguments]))
        except SignalException as stop:
            return 128 + stop.sigval
        except ChildFailedError as failure:
            rank, first = failure.get_first_failure()
            if first.exitcode > 0:
                return first.exitcode
            print(f"Rank {rank} was ended by {signal.Signals(-first.exitcode).name}.", file=sys.stderr)
            return 128 - first.exitcode
    return 0


if __name__ == "__main__":
    sys.exit(torchrun(sys.argv[1:]))
