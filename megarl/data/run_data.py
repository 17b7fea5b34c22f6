"""Reads a run's data, and matches it with its rewards."""

import json
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, replace
from itertools import accumulate, chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megarl.config.code_reward import CodeRewardConfig
from megarl.config.data import DataConfig
from megarl.config.rewards import MathRewardConfig, RewardConfig
from megarl.config.schema import Config
from megarl.data.columns import is_among, prompt_columns
from megarl.data.rows import Rows
from megarl.data.stream import Mix, Pool
from megarl.data.task_set import TaskSet
from megarl.data.tasks import TaskMaker
from megarl.data.tokenizer import Tokenizer
from megarl.errors import UserError
from megarl.records import Task
from megarl.runtime.run_folder import RunFolder


class HeldOut(NamedTuple):
    tasks: list[Task]  # of one source after another
    set_names: list[str]  # for each task, the data set in whose figures it counts


@dataclass(frozen=True)
class RunData:
    train: list[TaskSet]
    eval: list[TaskSet]
    is_format_1: bool

    @property
    def examples(self) -> list[Task]:
        return [task for each in self.train + self.eval for task in each.examples.values()]

    def held_out(self) -> HeldOut:
        return name_sets({str(each.rows.source): list(each.tried.values()) for each in self.eval})

    def mix(self) -> Mix:
        """Without weights, the sources are as one."""
        sets, firsts = self.train, [each.first for each in self.train]
        pools = [Pool(np.asarray(each.numbers), each.rows.source.weight or 1) for each in sets]
        if not any(each.rows.source.weight for each in sets):
            pools = [Pool(np.concatenate([pool.numbers for pool in pools]))]
        return Mix(pools, lambda number: sets[bisect_right(firsts, number) - 1].task(number))


def read_run_data(config: Config, context: int, tokenizer: Tokenizer, say: Callable[[str], None]) -> RunData:
    """For a model that has room for `context` tokens."""
    algorithm, data = config.algorithm, config.data
    rewards = {reward.type for reward in config.rewards} if config.rewards else {"code", "math"}
    is_format_1 = bool(data.train) and _began_in_format_1(config.run.dir)

    def read(sources: Sequence[Rows], section: str, is_train: bool) -> list[TaskSet]:
        if (new_tokens := getattr(config, section).max_new_tokens) >= context and sources:
            raise UserError(
                f"{section}.max_new_tokens is {new_tokens}, but the model's whole context is {context}."
            )
        names = list(dict.fromkeys(chain.from_iterable(rows.names for rows in sources)))
        maker = TaskMaker(tokenizer, context, new_tokens, rewards, data, None, names, is_format_1)
        if is_train and algorithm.cross_entropy_coef:
            maker = replace(maker, given_column=algorithm.cross_entropy_column)
        firsts = accumulate(map(len, sources), initial=0)
        sets = [
            TaskSet(rows, maker, say, first, data.vet_all or not is_train)
            for rows, first in zip(sources, firsts, strict=False)
        ]
        if sets:
            _check_use(sets, maker, rewards if config.rewards else set(), say)
        return sets

    measured = prompt_columns(data.columns)
    train = [Rows(source, measured) for source in data.train_sources]
    held_out = [Rows(source, measured, ("test", "validation")) for source in data.eval_sources]
    _check_settings(data, [name for rows in train + held_out for name in rows.names], tokenizer, say)
    train_sets, section = read(train, "rollout", True), "eval" if config.eval.max_new_tokens else "rollout"
    eval_sets = [read([rows], section, False)[0] for rows in held_out]
    for ours, theirs in data.columns.items():
        if train_sets and all(theirs in each.unseen for each in train_sets + eval_sets):
            say(f"Warning: data.columns.{ours} is `{theirs}`, but no row that was tried has a value there.")
    return RunData(train_sets, eval_sets, is_format_1)


def name_sets(by_source: Mapping[str, list[Task]]) -> HeldOut:
    """Each source is a data set, or several if its rows differ in `data_source`."""
    stems, held_out = {path: _stem(path) for path in by_source}, HeldOut([], [])
    for path, tasks in by_source.items():
        file = stems[path] if len(set(stems.values())) == len(stems) else path
        sources = [task.columns.get("data_source") for task in tasks]
        is_mixed = any(source != sources[0] for source in sources)
        held_out.tasks.extend(tasks)
        held_out.set_names.extend(
            f"{file}/{source}" if is_mixed and source is not None else file for source in sources
        )
    return held_out


def rewards_for(tasks: list[Task]) -> list[RewardConfig]:
    code: list[RewardConfig] = [CodeRewardConfig()] if any(task.suite for task in tasks) else []
    return [*code, MathRewardConfig()] if any(task.answer for task in tasks) else code


def _stem(source: str) -> str:
    """That of `math/*.parquet` is `math`."""
    path = Path(source.removeprefix("packaged:").removesuffix(".gz"))
    return path.stem.replace("*", "").replace(":", "-").strip("-_.") or path.parent.name or "eval"


def _began_in_format_1(folder: Path) -> bool:
    """Every rank looks for itself, since data is read before the ranks meet."""
    try:
        progress = json.loads((RunFolder(folder).checkpoints()[-1] / "progress.json").read_bytes())
        return progress["identity"].get("data.format", 1) == 1
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False  # there is no checkpoint, or resuming will say what is wrong with it


def _check_settings(
    data: DataConfig, names: list[str], tokenizer: Tokenizer, say: Callable[[str], None]
) -> None:
    for ours, theirs in data.columns.items():
        # `megarl eval` does not see the training data, which may be what a mapping is for.
        if not is_among(theirs, names) and (data.train or not is_among(ours, names)):
            raise UserError(
                f"data.columns.{ours} is `{theirs}`, but the data's columns are: "
                f"{', '.join(dict.fromkeys(names)):.300}. Write each pair as megarl's name: your column."
            )
    for name in data.chat_template_kwargs:
        if not tokenizer.template_reads(name):
            say(f"Warning: the model's chat template does not read data.chat_template_kwargs.{name}.")


def _check_use(sets: list[TaskSet], maker: TaskMaker, rewards: Set[str], say: Callable[[str], None]) -> None:
    """A setting that applies to no row would go unnoticed."""
    path, tried = ", ".join(str(each.rows.source) for each in sets), sum(len(each.tried) for each in sets)

    def having(part: str) -> int:
        return sum(each.having[part] for each in sets)

    if maker.given_column and not having("given_ids"):
        raise UserError(
            f"No row of {path} has text in `{maker.given_column}`. Set algorithm.cross_entropy_column."
        )
    for name, part, needed in (("code", "suite", "tests"), ("math", "answer", "`answer`")):
        if name in rewards and not having(part):
            raise UserError(f"No row of {path} has {needed}, so the {name} reward would never apply.")
        if name in rewards and (lacking := tried - having(part)):
            say(f"The {name} reward does not apply to {lacking} of them, which have no {needed}.")
    if (maker.data.system_prompt or maker.data.chat_template_kwargs) and (plain := having("text_prompt")):
        say(
            f"Warning: {plain} of them have text in `prompt`, which is completed with no system prompt and "
            "no chat template. To make it a user's message, set data.columns.question=prompt."
        )
