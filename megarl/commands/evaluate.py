"""`megarl eval`."""

from collections.abc import Sequence
from contextlib import ExitStack

from megarl.commands.rank import prepare_device, starting, watch_rank
from megarl.config.parallel import ParallelConfig
from megarl.config.reader import read_config
from megarl.config.schema import Config
from megarl.data.rows import check_files
from megarl.runtime.placement import Placement, read_placement, under_torchrun
from megarl.runtime.stops import exit_on_signals
from megarl.tracking.terminal import Terminal, take_terminal


def run_evaluation(source: str, overrides: Sequence[str]) -> int:
    """Returns the exit status."""
    config, placement = without_trainer(read_config(source, overrides, needs="eval")), read_placement()
    check_files(config.data)
    if not under_torchrun():
        from megarl.runtime.launcher import launch, process_count

        if (processes := process_count(config.fewest_ranks, exact=False)) > 1:
            return launch(["eval", source, *overrides], processes)
    exit_on_signals()
    log = config.run.dir / "logs" / f"eval-rank-{placement.rank}.log"
    with take_terminal(log, speaks=placement.rank == 0) as terminal:
        _run_rank(config, placement, terminal)
    return 0


def without_trainer(config: Config) -> Config:
    """A training config serves, on any number of ranks and with its training data absent."""
    data = config.data.model_copy(update={"train": None})
    return config.model_copy(update={"data": data, "parallel": ParallelConfig()})


def _run_rank(config: Config, placement: Placement, terminal: Terminal) -> None:
    with ExitStack() as cleanup:
        with starting(terminal):
            watch = cleanup.enter_context(watch_rank(config, placement, terminal))
            prepare_device(config, placement)
            from megarl.evaluation.standalone import start_evaluator, write_evaluation

            evaluator, world = cleanup.enter_context(start_evaluator(config, placement, terminal.say))
        with terminal.working_on("evaluating"):
            evaluation = evaluator.evaluate(version=0)
        terminal.show_evaluation(evaluation.sets)
        if world.rank == 0:
            terminal.say(f"The figures and the samples are in {write_evaluation(config, evaluation)}")
        world.barrier()
        watch.close(0)
    world.leave()
