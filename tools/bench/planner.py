"""What one rank spends on a step's plan, and how even the plan is, for a simulated job.

    python -m tools.bench.planner

The model is Llama 3.1 8B. Lengths are log-normal, by task and by sample, with a median of 1,100 tokens.
"""

import pickle
import time

import numpy as np

from megarl.batching.plan import Flops, Plan, Summary, plan_step
from megarl.config.parallel import ParallelConfig

LLAMA_8B = Flops(token=13_958_643_712, attended_pair=524_288, head_row=1_050_673_152)
SAMPLES, LONGEST = 16, 32_768
# Replicas, rollouts and tokens in a micro-batch.
JOBS = [(128, 6_560, 8192), (1024, 65_536, 8192), (1024, 65_536, 32_768), (128, 65_536, 8192)]


def long_tailed(rollouts: int) -> list[Summary]:
    generator, summaries = np.random.default_rng(0), []
    for group in range(rollouts // SAMPLES):
        prompt = int(generator.lognormal(6, 0.6))
        lengths = generator.lognormal(generator.normal(7, 0.8), 0.8, SAMPLES).clip(1, LONGEST).astype(int)
        summaries += [
            Summary(group, prompt + length - 1, prompt if sample else 0, length)
            for sample, length in enumerate(lengths.tolist())
        ]
    return summaries


def loads(plan: Plan, summaries: list[Summary]) -> np.ndarray:
    """Each replica's FLOPs, counted from the plan alone: a micro-batch runs each of its prompts once."""
    flops = np.zeros(len(plan))
    for replica, batches in enumerate(plan):
        for batch in batches:
            seen = set()
            for group, inputs, _, trained in (summaries[index] for index in batch):
                shared = inputs + 1 - trained if group in seen else 0
                seen.add(group)
                flops[replica] += (inputs - shared) * LLAMA_8B.token + trained * LLAMA_8B.head_row
                flops[replica] += (inputs**2 - shared**2) / 2 * LLAMA_8B.attended_pair
    return flops


def main() -> None:
    for replicas, rollouts, budget in JOBS:
        message = pickle.dumps(long_tailed(rollouts))
        start = time.perf_counter()
        summaries = pickle.loads(message)
        plan = plan_step(summaries, LLAMA_8B, replicas, ParallelConfig(micro_batch_tokens=budget))
        seconds, flops = time.perf_counter() - start, loads(plan, summaries)
        print(
            f"{replicas:>5} replicas, {rollouts:>6} rollouts, micro-batches of {budget:>5}: {seconds:.2f} s, "
            f"the busiest is {flops.max() / flops.mean() - 1:.1%} over the mean"
        )


if __name__ == "__main__":
    main()
