"""The few groups of each step that the run folder keeps for people to read."""

from collections.abc import Sequence
from typing import Any

from megarl.records import Group, Rollout, Task
from megarl.runtime.world import World

MOST_CHARACTERS, MOST_ROLLOUTS = 4000, 16


def sample_groups(groups: Sequence[Group], count: int, world: World) -> list[dict[str, Any]]:
    """A collective, whose result is on rank 0. Groups whose rewards differ come first, then earlier draws."""
    own = {(_is_flat(group), group.draw.number): group for group in groups}
    chosen = sorted(key for keys in world.gather(sorted(own)[:count]) for key in keys)[:count]
    by_rank = world.gather_on_first({key: _describe(own[key]) for key in chosen if key in own})
    return [of_rank[key] for key in chosen for of_rank in by_rank if key in of_rank]


def _is_flat(group: Group) -> bool:
    return len({rollout.reward for rollout in group.rollouts} - {None}) < 2


def _describe(group: Group) -> dict[str, Any]:
    task = group.draw.task
    rollouts = [
        {
            "text": _shortened(rollout.text),
            "reward": rollout.reward,
            "scores": rollout.scores,
            "statuses": rollout.statuses,
            "feedback": {name: _shortened(text) for name, text in rollout.feedback.items()},
            "finish_reason": rollout.finish_reason,
            "tokens": len(rollout.completion_ids),
        }
        for rollout in _spread(group.rollouts)
    ]
    prompt = _shortened(_prompt_text(task))
    return {"task": task.index, "origin": task.origin, "prompt": prompt, "rollouts": rollouts}


def _spread(rollouts: list[Rollout]) -> list[Rollout]:
    """Of too many, some at even steps from the worst to the best."""
    if len(rollouts) <= MOST_ROLLOUTS:
        return rollouts
    ranked = sorted(rollouts, key=lambda rollout: rollout.reward or 0)
    return [ranked[place * (len(ranked) - 1) // (MOST_ROLLOUTS - 1)] for place in range(MOST_ROLLOUTS)]


def _prompt_text(task: Task) -> str:
    if isinstance(task.prompt, str):
        return task.prompt
    return "\n\n".join(f"{message.get('role')}: {message.get('content') or ''}" for message in task.prompt)


def _shortened(text: str) -> str:
    if len(text) <= MOST_CHARACTERS:
        return text
    half = MOST_CHARACTERS // 2
    return f"{text[:half]}\n[{len(text) - 2 * half} characters left out]\n{text[-half:]}"
