"""Builds one rank's parts of a run, with the cheap checks first."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from megarl.batching.batcher import Batcher
from megarl.checkpoints.identity import Identity, contents, identify
from megarl.checkpoints.progress import read_progress, restore
from megarl.checkpoints.transcripts import read_transcript
from megarl.config.schema import Config
from megarl.data.stream import TaskStream
from megarl.evaluation.evaluator import Evaluator
from megarl.learner import Learner
from megarl.model.layout import forward_flops
from megarl.model.trainer import Trainer
from megarl.platform.device import memory_beside_engine
from megarl.platform.gauges import peak_flops
from megarl.platform.stack import Stack, adopt_stack
from megarl.reference.external import ExternalReference
from megarl.rollout.collector import Collector, new_collector
from megarl.rollout.engine import Sampling, choose_engine
from megarl.runtime.handover import HandOver
from megarl.runtime.placement import Placement
from megarl.runtime.world import World
from megarl.start import join_with_grader, open_inputs, start_station
from megarl.user_code import load_function
from megarl.weights.source import SourceModel


@dataclass(frozen=True)
class Job:
    config: Config
    world: World
    source: SourceModel
    stream: TaskStream
    handover: HandOver
    collector: Collector
    evaluator: Evaluator | None
    learner: Learner
    identity: Identity
    peak_flops: float  # of all devices together


@contextmanager
def start_job(
    config: Config, placement: Placement, say: Callable[[str], None], checkpoint: Path | None = None
) -> Iterator[Job]:
    """A collective, in which rank 0's checkpoint counts. The job that it yields is ready to generate."""
    rollout, inputs = config.rollout, open_inputs(config, placement, say)
    source, data, held_out = inputs.source, inputs.data, inputs.held_out
    for function in config.algorithm.functions:
        load_function(function)
    reference = ExternalReference(config) if config.reference.is_external else None
    if reference and placement.rank == 0:
        longest = max(each.longest for each in data.train) + rollout.max_new_tokens
        reference.check(inputs.tokenizer, source.config.vocab_size, longest)
        say(f"Reference: {config.reference.url or config.reference.function}")
    with join_with_grader(config, inputs, placement, say) as (world, grader):
        identity = identify(
            config, source, contents(data.train), contents(data.eval), world, data.is_format_1
        )
        progress = read_progress(checkpoint, identity, config) if checkpoint else None
        checkpoint, progress = world.broadcast((checkpoint, progress))
        stack = adopt_stack(config.kernels, world.device, source.dtype)
        say(_describe(config, world))
        say(f"Kernels: {stack.description}")
        sequences = (
            rollout.prompts_per_step * rollout.samples_per_prompt * (2 if rollout.max_staleness else 1)
        )
        station = start_station(config, inputs, world, grader, sequences)
        trainer = start_trainer(config, source, world, stack)
        room = memory_beside_engine(world.device, rollout.gpu_memory_fraction)
        handover = HandOver(
            config.offload, station.engine, trainer, lambda: learner.version, rollout.sync_bucket_mb, room
        )
        batcher = Batcher(config.parallel, world, forward_flops(source.config))
        learner: Learner = Learner(
            config.algorithm, trainer, batcher, rollout.max_new_tokens, handover.to_trainer, reference
        )
        sampling = Sampling(rollout.temperature, rollout.top_p, rollout.top_k, rollout.max_new_tokens)
        collector = new_collector(
            config,
            station,
            world,
            handover.to_engine,
            sampling,
            rollout.samples_per_prompt,
            rollout.max_staleness,
        )
        evaluator = (
            Evaluator(config, held_out, station, world, handover.to_engine) if held_out.tasks else None
        )
        stream = TaskStream(data.mix(), config.run.seed)
        if checkpoint and progress:
            restore(checkpoint, progress, config, learner, stream)
            collector.take_up(
                progress.carried, stream.draw, partial(read_transcript, checkpoint), progress.step
            )
            say(f"Resumed from {checkpoint}")
        # Last, when the graders' workers have started and leave the cores free.
        given = config.tracking.peak_tflops
        peak = sum(world.gather(given * 1e12 if given else peak_flops(world.device, source.dtype)))
        handover.to_engine()
        yield Job(config, world, source, stream, handover, collector, evaluator, learner, identity, peak)


def start_trainer(config: Config, source: SourceModel, world: World, stack: Stack) -> Trainer:
    return Trainer(
        source,
        config.parallel,
        config.optimizer,
        world,
        stack,
        config.rollout.temperature,
        reference=config.has_local_reference,
        value_head=bool(config.algorithm.value_coef),
    )


def _describe(config: Config, world: World) -> str:
    sizes = {name: getattr(config.parallel, name) for name in ("tensor", "pipeline", "context", "expert")}
    layout = ", ".join(
        [*(f"{name} {size}" for name, size in sizes.items() if size > 1), f"data {world.replicas}"]
    )
    model, ranks = config.model, f"{world.size} x {world.device.type}"
    return (
        f"Model: {model.path} in {model.dtype} on {ranks} ({layout}), "
        f"sampled by {choose_engine(config.rollout)} (tensor {config.rollout.tensor_parallel})"
    )
