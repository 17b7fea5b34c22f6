"""A run's memory in each phase of a step, on the GPU that holds most."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from megarl.config.schema import Config
from megarl.memory.activations import activation_bytes
from megarl.memory.state import checkpoint_bytes, parameter_count, state_bytes, value_bytes
from megarl.platform.device import GPU_RESERVE
from megarl.slurm.request import planned_placement

GIB = 2**30

type Parts = dict[str, float]  # bytes, by what takes them


@dataclass(frozen=True)
class Estimate:
    phases: dict[str, Parts]
    host: Parts  # of one node
    shortages: list[str]  # why the run does not fit


def estimate(config: Config, model: Any, prompt_tokens: int) -> Estimate:
    """`model` is the Hugging Face config, and `prompt_tokens` the length of the longest prompt."""
    placement, rollout = planned_placement(config), config.rollout
    longest, gpu = prompt_tokens + rollout.max_new_tokens, config.slurm.gpu_memory_gib * GIB
    step_tokens = longest * rollout.prompts_per_step * rollout.samples_per_prompt
    tokens = max(min(config.parallel.micro_batch_tokens, step_tokens), longest)
    engine, share = _engine_bytes(config, model, prompt_tokens), rollout.gpu_memory_fraction * gpu
    # vLLM takes its whole share and gives it back. transformers takes what it uses, and keeps its weights.
    sleeps, weights = rollout.engine != "transformers", {"engine's weights": engine["weights"]}
    generating = {"engine": share if sleeps else sum(engine.values())}
    # A bucket's shards and its whole tensors exist side by side.
    embedding = model.vocab_size * model.hidden_size * value_bytes(config)
    bucket = 2 * max(rollout.sync_bucket_mb * 2**20, embedding)
    by_stage, offloads = [], []
    for stage in range(config.parallel.pipeline):
        state = state_bytes(config, model, placement.size, stage)
        staying = config.offload.staying(state, (1 - GPU_RESERVE) * gpu - share)
        activations = {"activations": activation_bytes(config, model, tokens, stage)}
        by_stage.append(
            {
                "generate": generating | staying,
                "train": state | activations | ({} if sleeps else weights),
                "sync": weights | staying | {"parameters": state["parameters"], "bucket": bucket},
            }
        )
        offloads.append(sum(size for name, size in state.items() if name not in {*staying, "gradients"}))
    phases = {name: max((each[name] for each in by_stage), key=total) for name in by_stage[0]}
    host = {
        "offloaded": max(offloads) * placement.local_size,
        "a checkpoint being saved": checkpoint_bytes(config, model) / config.slurm.nodes,
    }
    shortages = [*engine_shortage(config, model, prompt_tokens), *_shortages(config, phases, host)]
    return Estimate(phases, host, shortages)


def engine_shortage(config: Config, model: Any, prompt_tokens: int) -> list[str]:
    """Why vLLM cannot start in its share of a GPU, if it cannot."""
    needed = total(_engine_bytes(config, model, prompt_tokens))
    share = config.rollout.gpu_memory_fraction * config.slurm.gpu_memory_gib * GIB
    if needed <= share or config.rollout.engine == "transformers" or config.slurm.gpus_per_node == 0:
        return []
    return [
        f"The engine needs {gib(needed)} for its weights and one sequence, and "
        f"rollout.gpu_memory_fraction gives it {gib(share)}."
    ]


def total(parts: Parts) -> float:
    return sum(parts.values())


def gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB / 10 else f"{size / 2**20:.1f} MiB"


def _engine_bytes(config: Config, model: Any, prompt_tokens: int) -> Parts:
    """The least that it can work with: its weights, and keys and values for the longest sequence."""
    size, ranks = value_bytes(config), config.rollout.tensor_parallel
    per_token = 2 * model.num_hidden_layers * max(model.num_key_value_heads // ranks, 1) * model.head_dim
    cache = (prompt_tokens + max(config.rollout.max_new_tokens, config.eval_new_tokens)) * per_token * size
    return {"weights": parameter_count(model) * size / ranks, "cache": cache}


def _shortages(config: Config, phases: dict[str, Parts], host: Parts) -> Iterator[str]:
    slurm, fraction = config.slurm, config.rollout.gpu_memory_fraction
    if slurm.host_memory_gib and total(host) > slurm.host_memory_gib * GIB:
        yield f"A node needs {gib(total(host))}, and slurm.host_memory_gib is {slurm.host_memory_gib:g}."
    if slurm.gpus_per_node == 0:
        return
    gpu = slurm.gpu_memory_gib * GIB
    for name, parts in phases.items():
        usable = max(1 - GPU_RESERVE, fraction if name == "generate" else 0) * gpu
        if total(parts) > usable:
            yield f"To {name}, a GPU needs {gib(total(parts))}, and only {gib(usable)} of it can be used."
