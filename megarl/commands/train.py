"""`megarl train`."""

from collections.abc import Sequence
from contextlib import ExitStack, closing

from megarl.commands.rank import prepare_device, starting, watch_rank
from megarl.config.reader import read_config
from megarl.config.schema import Config
from megarl.data.rows import check_files
from megarl.errors import UserError
from megarl.runtime.placement import Placement, read_placement, under_torchrun
from megarl.runtime.pulse import StoppedError
from megarl.runtime.run_folder import RunFolder
from megarl.runtime.stops import exit_on_signals, listen_for_stops
from megarl.tracking.terminal import Terminal, take_terminal
from megarl.tracking.trackers import Trackers, catch_up, check_trackers


def run_training(source: str, overrides: Sequence[str]) -> int:
    """Returns the exit status."""
    config, placement = read_config(source, overrides), read_placement()
    folder, logs = RunFolder(config.run.dir), config.run.dir / "logs"
    if folder.holds_finished(config):
        if placement.rank == 0:
            print(
                f"This run has already finished. Its model is in {folder.final}. For a new one, set run.dir."
            )
            catch_up(config.tracking, folder.path, print)
        return 0
    check_files(config.data)
    check_trackers(config.tracking)
    if not under_torchrun():
        from megarl.runtime.launcher import launch, process_count

        if (processes := process_count(config.fewest_ranks, exact=bool(config.parallel.data))) > 1:
            return launch(["train", source, *overrides], processes)
    exit_on_signals()
    with take_terminal(logs / f"rank-{placement.rank}.log", speaks=placement.rank == 0) as terminal:
        return _run_rank(config, placement, terminal, folder)


def _run_rank(config: Config, placement: Placement, terminal: Terminal, folder: RunFolder) -> int:
    is_first, status = placement.rank == 0, 0
    # The trackers close last, so that a failure is told before it waits for them.
    with closing(Trackers(config.tracking, terminal.say)) as trackers, ExitStack() as cleanup:
        with starting(terminal):
            watch = cleanup.enter_context(watch_rank(config, placement, terminal))
            watch.before_hard_exit, checkpoint = trackers.close, None
            if is_first:
                folder.lock()
                if folder.holds_finished(config):  # by a job that ended while this one started
                    raise UserError(f"Another job has just finished this run in {folder.path}.")
                checkpoint = next(reversed(folder.checkpoints()), None)
            prepare_device(config, placement)
            from megarl.job import start_job
            from megarl.loop import train
            from megarl.tracking.recorder import Recorder

            job = cleanup.enter_context(start_job(config, placement, terminal.say, checkpoint))
        if not folder.is_taken():
            raise UserError(f"The nodes do not share {folder.path}. Put run.dir on a shared file system.")
        listen_for_stops(config.run.stop_margin_seconds)
        if is_first:
            if kept := folder.begin(config, job.learner.version):
                terminal.say(
                    f"The files that were in {folder.path} are now in {kept}. With no checkpoint among them, "
                    "this run starts from step 1."
                )
            trackers.follow(folder.path, kept)
        try:
            train(job, Recorder(config.run, job.world, terminal, folder if is_first else None))
        except StoppedError as stopped:
            status = stopped.stop.status
        trackers.close(stopped=True)  # or finished, which the senders see for themselves
        job.world.barrier()  # torchrun ends all ranks when one exits with a status
        watch.close(status)
    job.world.leave()
    return status
