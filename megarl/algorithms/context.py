"""What every loss term reads."""

from collections.abc import Mapping
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from megarl.config.algorithm import AlgorithmConfig
from megarl.errors import UserError


class Scores(Protocol):
    """What the head knows of some tokens. Gradients flow back through both."""

    logprobs: Tensor

    @property
    def entropy(self) -> Tensor: ...


class LossContext:
    """Some sampled tokens. Each attribute has a value per token, and is computed once, when first read."""

    def __init__(self, config: AlgorithmConfig, scores: Scores, known: Mapping[str, Tensor]) -> None:
        self.config, self._scores, self._known = config, scores, known
        # Given text is packed among the rollouts, but only the cross-entropy may see it.
        # As places, since each use of a mask would wait for the GPU.
        given = known.get("given_weights")
        self._sampled = slice(None) if given is None else (given == 0).nonzero()[:, 0]

    def _read(self, name: str, remedy: str = "") -> Tensor:
        if name not in self._known:
            raise UserError(f"A loss term reads {name}, which this run does not compute. {remedy}")
        return self._known[name][self._sampled]

    @cached_property
    def logprobs(self) -> Tensor:
        return self._scores.logprobs[self._sampled]

    @cached_property
    def entropy(self) -> Tensor:
        return self._scores.entropy[self._sampled]

    @cached_property
    def advantages(self) -> Tensor:
        return self._read("advantages")

    @cached_property
    def weights(self) -> Tensor:
        """Of each token in the loss, with the global denominators already in them."""
        return self._read("weights")

    @cached_property
    def old_logprobs(self) -> Tensor:
        # In a step's first update the old policy is the one being scored, which saves a pass.
        return self._read("old_logprobs") if "old_logprobs" in self._known else self.logprobs.detach()

    @cached_property
    def log_ratio(self) -> Tensor:
        return self.logprobs - self.old_logprobs

    @cached_property
    def ratio(self) -> Tensor:
        return self.log_ratio.exp()

    @cached_property
    def sequence_ratio(self) -> Tensor:
        return self.rollout_mean(self.log_ratio).exp()

    @cached_property
    def is_fresh(self) -> Tensor:
        """Whether the old policy itself sampled the token, and not the weights of an earlier step."""
        return self._read("stale") == 0 if "stale" in self._known else torch.ones_like(self.weights).bool()

    @cached_property
    def reference_gap(self) -> Tensor:
        return self.logprobs - self._read("reference_logprobs", "Give the term `uses_reference: true`.")

    @cached_property
    def sampler_gap(self) -> Tensor:
        return self.old_logprobs - self._read("sampler_logprobs")

    @cached_property
    def sampler_correction(self) -> Tensor:
        config, gap = self.config, self.sampler_gap
        if config.sampler_correction is None:
            return torch.ones_like(gap)
        ratio = (gap if config.sampler_level == "token" else self.rollout_sum(gap)).exp()
        if config.sampler_correction == "truncate":
            return ratio.clamp(max=config.sampler_cap)
        return ratio.where((config.sampler_floor <= ratio) & (ratio <= config.sampler_cap), 0.0)

    @cached_property
    def values(self) -> Tensor:
        return self._read("values", "Set algorithm.value_coef.")

    @cached_property
    def old_values(self) -> Tensor:
        return self._read("old_values", "Set algorithm.value_coef.")

    @cached_property
    def returns(self) -> Tensor:
        return self._read("returns", "Set algorithm.value_coef.")

    def rollout_sum(self, values: Tensor) -> Tensor:
        """For each token, the sum over its rollout. It needs a context that holds whole rollouts."""
        samples = self._read("sample")
        sums = values.new_zeros(len(self._known["sample"])).index_put((samples,), values, accumulate=True)
        return sums[samples]

    def rollout_mean(self, values: Tensor) -> Tensor:
        return self.rollout_sum(values) / self.rollout_sum(torch.ones_like(values))
