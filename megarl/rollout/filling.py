"""Samples a step's batch, and goes on sampling while the filters leave it short."""

import math

from megarl.algorithms.batch import Batch
from megarl.algorithms.filters import Selection, select, solved_tasks
from megarl.config.algorithm import AlgorithmConfig
from megarl.config.schema import RolloutConfig
from megarl.data.stream import TaskStream
from megarl.rewards.overlong import add_overlong_penalty
from megarl.rollout.collector import Collector, tally_groups
from megarl.tracking.tally import Tally


def fill(
    batch: Batch,
    stream: TaskStream,
    collector: Collector,
    rollout: RolloutConfig,
    algorithm: AlgorithmConfig,
    tally: Tally,
) -> tuple[Selection, dict[str, float]]:
    """A collective that decides on the global batch. Returns which rollouts are kept, and metrics."""
    wanted = count = rollout.prompts_per_step
    drawn = 0
    for refills in range(algorithm.refill_rounds + 1):
        groups = collector.collect(count, stream.take, batch.version, tally)
        add_overlong_penalty(groups, rollout.max_new_tokens, algorithm.overlong_fraction)
        tally_groups(groups, tally)
        for each in (each for group in groups for each in group.rollouts):
            tally.add("tokens/generated", tokens := len(each.completion_ids))
            tally.average("rollout/staleness", batch.version * tokens - sum(each.versions), tokens)
            tally.average("entropy", -sum(each.logprobs), tokens)
        batch.extend(groups)
        selection = select(batch, algorithm, wanted)
        if algorithm.retire_at:
            stream.retired |= solved_tasks(batch, algorithm.retire_at, rollout.samples_per_prompt)
        drawn, missing = drawn + count, wanted - selection.groups
        metrics = (
            {"refill/rounds": refills, "refill/missing_groups": missing} if algorithm.refill_rounds else {}
        )
        if not missing or stream.is_exhausted:
            break
        tally.end_phase("train")  # a filter may have run a model
        # Enough to fill the gap if groups go on being kept at this rate.
        count = min(math.ceil(missing * drawn / max(selection.groups, 1)), wanted)
    rates = {f"filter/{name}": rate for name, rate in selection.drop_rates.items()}
    counts = {"rollout/kept": int(selection.kept.sum())}
    if algorithm.retire_at:
        counts["tasks/retired"] = len(stream.retired)
    return selection, {**metrics, **rates, **counts}
