"""Loss terms, each a function from the shared context to a value per token, and their weighted sum."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from megarl import user_code
from megarl.algorithms.context import LossContext, Scores
from megarl.config.algorithm import AlgorithmConfig
from megarl.errors import UserError
from megarl.tracking.tally import Tally

type Term = Callable[[LossContext], Tensor]


def _clipped(context: LossContext, ratio: Tensor) -> Tensor:
    within = ratio.clamp(1 - context.config.clip_low, 1 + context.config.clip_high)
    return -torch.minimum(ratio * context.advantages, within * context.advantages)


def clip(context: LossContext) -> Tensor:
    return _clipped(context, context.ratio)


def sequence_clip(context: LossContext) -> Tensor:
    return _clipped(context, context.sequence_ratio)


def reinforce(context: LossContext) -> Tensor:
    return -context.advantages * context.logprobs


def cispo(context: LossContext) -> Tensor:
    return context.ratio.detach().clamp(max=context.config.ratio_cap) * reinforce(context)


POLICY_LOSSES: dict[str, Term] = {term.__name__: term for term in (clip, sequence_clip, reinforce, cispo)}


def _is_clipped(context: LossContext) -> Tensor:
    """Whether the policy loss clipped a token's ratio in a way that changes its gradient."""
    config, advantages = context.config, context.advantages
    ratio = context.sequence_ratio if config.policy_loss == "sequence_clip" else context.ratio
    if config.policy_loss == "cispo":
        return (ratio > config.ratio_cap) & (advantages != 0)
    return (ratio > 1 + config.clip_high) & (advantages > 0) | (ratio < 1 - config.clip_low) & (
        advantages < 0
    )


def policy(context: LossContext) -> Tensor:
    return POLICY_LOSSES[context.config.policy_loss](context) * context.sampler_correction


def kl(context: LossContext) -> Tensor:
    gap = context.reference_gap
    return gap**2 / 2 if context.config.kl_estimator == "k2" else torch.expm1(-gap) + gap


def negative_entropy(context: LossContext) -> Tensor:
    return -context.entropy


def value(context: LossContext) -> Tensor:
    reach = context.config.value_clip
    within = context.old_values + (context.values - context.old_values).clamp(-reach, reach)
    return torch.maximum((context.values - context.returns) ** 2, (within - context.returns) ** 2) / 2


def _users_term(name: str, context: LossContext) -> Tensor:
    result = user_code.call(name, context)
    if not isinstance(result, Tensor) or result.shape != context.logprobs.shape:
        raise UserError(
            f"{name} must return a tensor with one value per token, shaped like context.logprobs."
        )
    return result


class Loss:
    """The composite loss of one step, and what it needs."""

    def __init__(self, config: AlgorithmConfig, kl_coef: float) -> None:
        self._config = config
        terms: dict[str, tuple[float, Term]] = {
            "policy": (config.policy_coef, policy),
            "kl": (0.0 if config.has_kl_in_reward else kl_coef, kl),
            "entropy": (config.entropy_coef, negative_entropy),
            "value": (config.value_coef, value),
        }
        for place, term in enumerate(config.terms):
            name = term.function.rpartition(":")[2]
            terms[f"{name}_{place}" if name in terms else name] = (
                term.weight,
                partial(_users_term, term.function),
            )
        self._terms = {name: term for name, term in terms.items() if term[0]}
        self.reads_reference = "kl" in self._terms or any(term.uses_reference for term in config.terms)
        # Nothing is known of a user's term, so it gets whole rollouts and their entropy.
        self.may_read_entropy = bool(config.entropy_coef or config.terms)
        self.needs_whole_rollouts = bool(
            config.terms or config.policy_loss == "sequence_clip" or config.sampler_level == "rollout"
        )

    def depends_on(self, advantages: bool) -> bool:
        """Whether a rollout adds to the gradient, given whether it has any advantage that is not 0."""
        return any(advantages or name != "policy" for name in self._terms)

    def __call__(self, scores: Scores, known: Mapping[str, Tensor], tally: Tally) -> Tensor:
        """What these tokens add to the loss."""
        parts = {}
        if "weights" in known:
            context = LossContext(self._config, scores, known)
            parts = {
                name: coef * (term(context) * context.weights).sum()
                for name, (coef, term) in self._terms.items()
            }
            gap, is_fresh = context.sampler_gap.detach(), context.is_fresh
            tally.average("mismatch/logprob_abs_mean", gap.abs().where(is_fresh, 0).sum(), is_fresh.sum())
            if "policy" in parts and self._config.policy_loss != "reinforce":
                tally.average("clip_rate", _is_clipped(context).sum(), len(gap))
        if "given_weights" in known:
            parts["cross_entropy"] = (
                -self._config.cross_entropy_coef * (scores.logprobs * known["given_weights"]).sum()
            )
        total = torch.stack(list(parts.values())).sum()
        for name, part in {**{f"loss/{name}": part for name, part in parts.items()}, "loss": total}.items():
            tally.add(name, part.detach() / self._config.updates_per_step)
        return total
