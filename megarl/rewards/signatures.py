"""The arguments that TRL and verl give a reward function."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any, NamedTuple

from megarl.data.rows import ground_truth
from megarl.records import Group, Rollout

VERL_ORDER = ("data_source", "solution_str", "ground_truth", "extra_info")


class Call(NamedTuple):
    arguments: dict[str, Any]
    lengths: list[int]  # of the completions that it scores


@dataclass(frozen=True)
class TrainerState:
    """What reward functions read of the class that transformers has under this name."""

    max_steps: int = 1
    num_train_epochs: float = 1.0
    is_world_process_zero: bool = True
    is_local_process_zero: bool = True
    global_step: int = 0

    @property
    def epoch(self) -> float:
        return self.num_train_epochs * self.global_step / self.max_steps


def trl_calls(group: Group, state: TrainerState) -> list[Call]:
    task, rollouts = group.draw.task, group.rollouts
    is_chat = not isinstance(task.prompt, str)
    columns = {name: value for name, value in task.columns.items() if name != "prompt"}
    arguments = {name: [value] * len(rollouts) for name, value in columns.items()} | {
        "prompts": [deepcopy(task.prompt) for _ in rollouts],  # a judge may append its completion to each
        "completions": [[{"role": "assistant", "content": r.text}] if is_chat else r.text for r in rollouts],
        "completion_ids": [rollout.completion_ids for rollout in rollouts],
    }
    return [Call(arguments | {"trainer_state": state}, _lengths(rollouts))]


def verl_calls(group: Group) -> list[Call]:
    columns = group.draw.task.columns
    return [Call(_verl_arguments(columns, rollout), _lengths([rollout])) for rollout in group.rollouts]


def verl_batch_calls(group: Group) -> list[Call]:
    each = [call.arguments for call in verl_calls(group)]
    return [Call({f"{name}s": [one[name] for one in each] for name in VERL_ORDER}, _lengths(group.rollouts))]


def _verl_arguments(columns: dict[str, Any], rollout: Rollout) -> dict[str, Any]:
    extra_info = columns if columns.get("extra_info") is None else columns["extra_info"] or {}
    if isinstance(extra_info, dict):
        # verl counts the prompt as a turn, and each insertion with the answer to it as two more.
        extra_info = {"num_turns": 2 + 2 * len(rollout.inserted), "rollout_reward_scores": {}} | extra_info
    values = columns.get("data_source"), rollout.text, ground_truth(columns), extra_info
    return dict(zip(VERL_ORDER, values, strict=True))


def _lengths(rollouts: list[Rollout]) -> list[int]:
    return [len(rollout.completion_ids) for rollout in rollouts]
