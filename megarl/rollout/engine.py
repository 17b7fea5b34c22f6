"""What the training loop needs of an inference engine, and the choice of one."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import NamedTuple, Protocol

import torch

from megarl.config.schema import RolloutConfig
from megarl.errors import UserError
from megarl.records import Completion
from megarl.weights.reshard import NamedTensors
from megarl.weights.source import SourceModel


class Workload(NamedTuple):
    stop_ids: frozenset[int]
    max_length: int  # of a prompt and all that follows it
    sequences: int  # that are worth keeping room for
    temperature: float  # of the logprobs, which is the trainer's


class Sampling(NamedTuple):
    temperature: float  # 0 takes the likeliest token
    top_p: float
    top_k: int | None
    max_new_tokens: int


class Request(NamedTuple):
    key: int
    context: list[int]
    seed: int
    sampling: Sampling  # between two calls of `interrupt`, only its limit may differ


class Engine(Protocol):
    """The tensor-parallel ranks of an engine must make the same calls in the same order."""

    # Of the requests' contexts: all tokens, and those that were not computed again. A reader may reset them.
    context_tokens: int
    cached_tokens: int

    def from_first_rank[T](self, message: T) -> T: ...

    def step(self, requests: Sequence[Request]) -> dict[int, Completion]:
        """Takes more requests, samples about a token for each that it has, and returns those that ended.

        Logprobs are at the workload's temperature, before top_p and top_k.
        """

    def interrupt(self) -> dict[int, Completion]:
        """Gives up every request, and returns what it has of each."""

    def sleep(self) -> None:
        """Gives up the device's memory and the weights in it."""

    def load_weights(self, weights: NamedTensors, version: int) -> None:
        """Takes a whole model, under Hugging Face names, and only the memory that it needs."""

    def wake(self) -> None:
        """Takes the rest of its memory, after `load_weights`."""


def choose_engine(config: RolloutConfig) -> str:
    has_vllm = find_spec("vllm") is not None
    name = config.engine if config.engine != "auto" else "vllm" if has_vllm else "transformers"
    if name == "vllm" and not has_vllm:
        raise UserError(
            "rollout.engine is vllm, but vLLM is not installed. Install megarl with its `vllm` extra."
        )
    if name == "transformers" and config.tensor_parallel > 1:
        raise UserError(
            "rollout.tensor_parallel above 1 needs vLLM. The transformers engine runs on one rank."
        )
    return name


def start_engine(
    config: RolloutConfig, source: SourceModel, workload: Workload, device: torch.device
) -> Engine:
    """A collective. The engine has no usable weights until it is given some."""
    if choose_engine(config) == "vllm":
        from megarl.rollout.vllm_engine import VllmEngine

        return VllmEngine(config, source, workload, device)
    from megarl.rollout.transformers_engine import TransformersEngine

    return TransformersEngine(source, workload, device)
