"""The parts that training and evaluation both start with: model, data, grader, world and engine."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import NamedTuple

from megarl.config.schema import Config
from megarl.data.run_data import HeldOut, RunData, read_run_data, rewards_for
from megarl.data.store import unname_copies
from megarl.data.tokenizer import Tokenizer
from megarl.errors import UserError
from megarl.model.layout import check_layout
from megarl.pipelines.loading import Pipeline
from megarl.rewards.grader import Grader
from megarl.rollout.desk import Station
from megarl.rollout.engine import Workload, choose_engine, start_engine
from megarl.runtime.placement import Placement
from megarl.runtime.world import World, join_world
from megarl.weights.source import SourceModel, open_model


class Inputs(NamedTuple):
    source: SourceModel
    pipeline: Pipeline
    tokenizer: Tokenizer
    data: RunData
    held_out: HeldOut


def open_inputs(config: Config, placement: Placement, say: Callable[[str], None]) -> Inputs:
    """Needs no other rank. The cheap checks come first."""
    choose_engine(config.rollout)
    source = open_model(config.model)
    check_layout(source.config, config.parallel, config.rollout.tensor_parallel, placement)
    pipeline = Pipeline(config.rollout)
    tokenizer = Tokenizer(source.folder, pipeline.tools, config.data.chat_template_kwargs)
    data = read_run_data(config, source.config.max_position_embeddings, tokenizer, say)
    return Inputs(source, pipeline, tokenizer, data, data.held_out())


@contextmanager
def join_with_grader(
    config: Config, inputs: Inputs, placement: Placement, say: Callable[[str], None]
) -> Iterator[tuple[World, Grader | None]]:
    """A collective. Only the first rank of each engine gets a grader."""
    with ExitStack() as cleanup:
        grader, engine_ranks = None, config.rollout.tensor_parallel
        if placement.rank % engine_ranks == 0:
            rewards = config.rewards or rewards_for(inputs.data.examples)
            steps, tasks = config.run.steps, sum(len(each.numbers) for each in inputs.data.train)
            epochs = steps * config.rollout.prompts_per_step / max(tasks, 1)
            grader = Grader(rewards, config.sandbox, placement.local_size // engine_ranks, steps, epochs)
            cleanup.enter_context(closing(grader))
            if inputs.pipeline.runs_code:
                grader.sandbox()
            if grader.sandbox_description:
                say(f"Sandbox: {grader.sandbox_description}")
        world = join_world(config.parallel, placement, config.run.collective_timeout_seconds)
        _check_one_runtime(world.gather(grader.sandbox_description if grader else None))
        unname_copies()
        yield world, grader


def start_station(
    config: Config, inputs: Inputs, world: World, grader: Grader | None, sequences: int
) -> Station:
    """A collective. The engine has measured its share of an empty GPU, and sleeps until it gets weights."""
    rollout = config.rollout
    lengths = [each.longest + rollout.max_new_tokens for each in inputs.data.train]
    lengths += [each.longest + config.eval_new_tokens for each in inputs.data.eval]
    stop_ids = frozenset() if rollout.ignore_eos else inputs.tokenizer.stop_ids
    workload = Workload(stop_ids, max(lengths), sequences, rollout.temperature)
    engine = start_engine(rollout, inputs.source, workload, world.device)
    engine.sleep()
    world.barrier()  # engines compile at different speeds
    return Station(engine, inputs.tokenizer, inputs.pipeline, grader)


def _check_one_runtime(sandboxes: list[str | None]) -> None:
    """Runtimes may have different Pythons and packages, and a reward must not depend on the node."""
    if len(names := {description.split()[0] for description in sandboxes if description}) > 1:
        raise UserError(
            f"The nodes chose different sandboxes: {', '.join(sorted(names))}. "
            "Set sandbox.runtime to the one that you want, and the node where it fails will say why."
        )
