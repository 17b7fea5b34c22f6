"""`megarl check`. Each check is the code that training runs."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from megarl.commands.convert import import_megatron
from megarl.config.reader import read_config
from megarl.config.schema import Config
from megarl.data.run_data import read_run_data, rewards_for
from megarl.data.tokenizer import Tokenizer
from megarl.errors import UserError
from megarl.memory.estimate import Parts, estimate, gib, total
from megarl.memory.proposal import propose
from megarl.memory.state import checkpoint_bytes, parameter_count, value_bytes
from megarl.model.layout import check_layout
from megarl.pipelines.loading import Pipeline
from megarl.records import Draw, Group, Rollout, Task
from megarl.reference.external import ExternalReference
from megarl.rewards.grader import Grader
from megarl.rollout.engine import choose_engine
from megarl.slurm.container import check_image, job_sandbox
from megarl.slurm.request import planned_placement
from megarl.slurm.script import batch_script
from megarl.tracking.trackers import check_trackers
from megarl.user_code import load_function
from megarl.weights.source import ModelOutline, holds_checkpoint, open_model, open_outline

_TRIAL_COMPLETION = "```python\nprint(1)\n```\nThe answer is \\boxed{1}."
_MOST_TRIALS = 8


class _Problems(list[str]):
    @contextmanager
    def noting(self) -> Iterator[None]:
        """Goes on after a failure, so that one check shows all that is wrong."""
        try:
            yield
        except UserError as error:
            if str(error) not in self:
                self.append(str(error))


def run_check(source: str, overrides: Sequence[str]) -> None:
    config, problems = read_config(source, overrides), _Problems()
    with problems.noting():
        batch_script(config)
        check_image(config)
    for function in config.algorithm.functions:
        with problems.noting():
            load_function(function)
    with problems.noting():
        if not config.slurm.container:  # which has its own engines
            engine = {"engine": choose_engine(config.rollout)}
            config = config.model_copy(update={"rollout": config.rollout.model_copy(update=engine)})
    with problems.noting():
        if not config.slurm.container:
            check_trackers(config.tracking)
    with problems.noting():
        _check_with_model(config, open_outline(config.model.path), problems)
    if len(problems) > 1:
        raise UserError("\n\n".join([f"There are {len(problems)} problems.", *problems]))
    if problems:
        raise UserError(problems[0])
    print("No problems found.")


def _check_with_model(config: Config, outline: ModelOutline, problems: _Problems) -> None:
    model, placement, prompt_tokens = outline.config, planned_placement(config), 0
    print(f"Model: {config.model.path}, {model.model_type} with {parameter_count(model):,} parameters")
    with problems.noting():
        _check_weights(config, outline.folder)
    with problems.noting():
        tokenizer = Tokenizer(
            outline.folder, Pipeline(config.rollout).tools, config.data.chat_template_kwargs
        )
        data = read_run_data(config, model.max_position_embeddings, tokenizer, print)
        prompt_tokens = max(each.longest for each in data.train + data.eval)
        _try_rewards(config, data.examples, tokenizer)
    with problems.noting():
        if config.reference.function:  # a server may exist only once the job does
            ExternalReference(config).check_vocabulary(Tokenizer(outline.folder))
    with problems.noting():
        _check_disk(config, model)
    check_layout(model, config.parallel, config.rollout.tensor_parallel, placement)
    kind = "CPU processes" if config.slurm.gpus_per_node == 0 else "GPUs"
    replicas = placement.size // config.parallel.ranks_per_replica
    print(f"Layout: {config.slurm.nodes} x {placement.local_size} {kind}, data {replicas}")
    _check_memory(config, model, prompt_tokens)


def _check_weights(config: Config, folder: Path) -> None:
    """Reads the headers of a folder's files. A name's weights would have to be downloaded."""
    if Path(config.model.path).expanduser().is_dir():
        if holds_checkpoint(folder):
            import_megatron()
        open_model(config.model)


def _try_rewards(config: Config, tasks: list[Task], tokenizer: Tokenizer) -> None:
    """Grades a made-up completion for each of the first tasks, which differ in kind."""
    ids = tokenizer.encode_completion(_TRIAL_COMPLETION)
    # Grading nodes exist only inside the job, and a login node is shared.
    sandbox = job_sandbox(config).model_copy(update={"nodes": None, "workers": 1})
    trials, rewards = tasks[:_MOST_TRIALS], config.rewards or rewards_for(tasks)
    with closing(Grader(rewards, sandbox, graders_on_node=1)) as grader:
        if grader.sandbox_description:
            print(f"Sandbox: {grader.sandbox_description}")
        for task in trials:
            rollouts = [
                Rollout(ids, [0.0] * len(ids), [0] * len(ids), "stop", _TRIAL_COMPLETION)
                for _ in range(config.rollout.samples_per_prompt)
            ]
            if grader.submit(Group(Draw(0, task, 0), rollouts))().rollouts[0].reward is None:
                print(f"Warning: {task.origin} got no reward. None applies to it, or one ran out of time.")
    print(f"Rewards: {', '.join(reward.name for reward in rewards)}, tried on {len(trials)} of the rows")


def _check_disk(config: Config, model: Any) -> None:
    folder = config.run.dir.absolute()
    nearest = next(path for path in (folder, *folder.parents) if os.path.exists(path))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise UserError(f"{nearest} is not a folder that you can write to. Set run.dir to another.")
    # A new checkpoint is whole before an old one goes.
    checkpoint, copies = checkpoint_bytes(config, model), config.run.keep_checkpoints + 1
    needed, free = (
        copies * checkpoint + parameter_count(model) * value_bytes(config),
        shutil.disk_usage(nearest).free,
    )
    print(f"Disk: {gib(checkpoint)} a checkpoint, {gib(needed)} for {copies} and the final model")
    if needed > free:
        print(f"Warning: only {gib(free)} are free in {nearest}.")


def _check_memory(config: Config, model: Any, prompt_tokens: int) -> None:
    memory = estimate(config, model, prompt_tokens)
    if config.slurm.gpus_per_node == 0:
        print(f"Memory of a process that trains: {_itemised(memory.phases['train'])}")
    else:
        print(f"Memory of the fullest GPU, which has {config.slurm.gpu_memory_gib:g} GiB:")
        for phase, parts in memory.phases.items():
            print(f"  {phase:<9}{_itemised(parts)}")
    print(f"Host memory of a node: {_itemised(memory.host)}")
    if memory.shortages:
        advice = "No layout was found that fits. Lower rollout.max_new_tokens, or take a smaller model."
        if config.slurm.gpus_per_node == 0:
            advice = "Raise slurm.nodes."
        elif overrides := propose(config, model, prompt_tokens):
            advice = f"It fits with:\n  {' '.join(overrides)}"
        raise UserError("\n".join(["The run will not fit.", *memory.shortages, advice]))


def _itemised(parts: Parts) -> str:
    return f"{gib(total(parts))} ({', '.join(f'{name} {gib(size)}' for name, size in parts.items() if size)})"
