"""Every config key, with its type and default. docs/configuration.md describes them."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from megarl.config.algorithm import AlgorithmConfig
from megarl.config.data import DataConfig
from megarl.config.evaluation import EvalConfig
from megarl.config.kernels import KernelsConfig
from megarl.config.parallel import OffloadConfig, ParallelConfig
from megarl.config.reference import ReferenceConfig
from megarl.config.rewards import RewardConfig
from megarl.config.sandbox import SandboxConfig
from megarl.config.section import Section, Text
from megarl.config.selection import simple_filters
from megarl.config.slurm import SlurmConfig
from megarl.config.tracking import TrackingConfig


class ModelConfig(Section):
    path: Text
    dtype: Literal["bfloat16", "float32"] = "bfloat16"


class RolloutConfig(Section):
    engine: Literal["auto", "vllm", "transformers"] = "auto"
    prompts_per_step: PositiveInt = 8
    samples_per_prompt: PositiveInt = 8
    max_new_tokens: PositiveInt = 256
    temperature: PositiveFloat = 1.0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: PositiveInt | None = None
    ignore_eos: bool = False
    tensor_parallel: PositiveInt = 1
    max_staleness: NonNegativeInt = 0
    max_concurrent: PositiveInt = 512
    pipeline: Text | None = None
    pipeline_options: dict[str, Any] = Field(default_factory=dict)
    gpu_memory_fraction: Annotated[float, Field(gt=0, lt=1)] = 0.7
    sync_bucket_mb: PositiveFloat = 256.0


class OptimizerConfig(Section):
    lr: NonNegativeFloat = 1e-6
    warmup_steps: NonNegativeInt = 0
    decay: Literal["constant", "linear", "cosine"] = "constant"
    min_lr: NonNegativeFloat = 0.0
    weight_decay: NonNegativeFloat = 0.0
    clip_grad: NonNegativeFloat = 1.0

    @model_validator(mode="after")
    def _decays_downward(self) -> Self:
        if self.min_lr > self.lr:
            raise ValueError("min_lr is above lr")
        return self


class RunConfig(Section):
    dir: Annotated[Path, AfterValidator(Path.expanduser)] = Path("runs/default")
    steps: PositiveInt = 100
    seed: int = 0
    dump_rollouts: bool = False
    sample_groups: NonNegativeInt = 1
    max_mismatch: PositiveFloat | None = 0.2
    mismatch_steps: PositiveInt = 5
    save_every: PositiveInt | None = None
    save_minutes: PositiveFloat = 30.0
    keep_checkpoints: PositiveInt = 2
    stop_margin_seconds: NonNegativeFloat = 300.0
    silence_seconds: Annotated[float, Field(ge=5)] = 20.0  # torchrun may take 30 more to end a frozen rank
    stall_minutes: PositiveFloat = 20.0
    collective_timeout_seconds: PositiveFloat = 1800.0


class Config(Section):
    model: ModelConfig
    data: DataConfig
    rewards: Annotated[list[RewardConfig], Field(min_length=1)] | None = None
    algorithm: AlgorithmConfig = AlgorithmConfig()
    reference: ReferenceConfig = ReferenceConfig()
    rollout: RolloutConfig = RolloutConfig()
    eval: EvalConfig = EvalConfig()
    parallel: ParallelConfig = ParallelConfig()
    offload: OffloadConfig = OffloadConfig()
    kernels: KernelsConfig = KernelsConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    sandbox: SandboxConfig = SandboxConfig()
    run: RunConfig = RunConfig()
    tracking: TrackingConfig = TrackingConfig()
    slurm: SlurmConfig = SlurmConfig()

    @model_validator(mode="after")
    def _algorithm_fits_the_run(self) -> Self:
        if not self.data.train:
            return self
        self.algorithm.check_sampling(self.rollout.prompts_per_step, self.rollout.samples_per_prompt)
        filters = {part.type for part in simple_filters(self.algorithm.filters)}
        if "unparsable" in filters and self.rewards and not {"code", "math"} & {r.type for r in self.rewards}:
            raise ValueError("The filter unparsable needs the code or the math reward, which say what parses")
        if "truncated" in filters and self.rollout.ignore_eos:
            raise ValueError(
                "With rollout.ignore_eos every rollout is truncated, so the filter would drop all"
            )
        if self.reference.is_external and not self.algorithm.has_reference:
            raise ValueError(
                "Nothing would read the reference. Set algorithm.kl_coef, or leave out reference"
            )
        if self.reference.url and self.rollout.temperature != 1:
            raise ValueError(
                "The KL is taken at rollout.temperature, and vLLM gives a prompt's logprobs only at 1. "
                "Set rollout.temperature to 1, or leave out reference.url"
            )
        return self

    @property
    def has_local_reference(self) -> bool:
        return self.algorithm.has_reference and not self.reference.is_external

    @property
    def eval_new_tokens(self) -> int:
        return self.eval.max_new_tokens or self.rollout.max_new_tokens

    @property
    def fewest_ranks(self) -> int:
        """The smallest world that holds whole trainer replicas and whole engines."""
        parallel = self.parallel
        if parallel.data:
            return parallel.ranks_per_replica * parallel.data
        return math.lcm(
            parallel.ranks_per_replica, parallel.expert * parallel.pipeline, self.rollout.tensor_parallel
        )
