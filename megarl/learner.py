"""Everything between graded rollouts and updated weights. It is the same for every algorithm."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from megarl.algorithms.advantages import assign_advantages
from megarl.algorithms.batch import Batch
from megarl.algorithms.controllers import RunningMoments, adapted_kl_coef
from megarl.algorithms.filters import Selection
from megarl.algorithms.losses import Loss
from megarl.algorithms.metrics import log_ratio_to_reference
from megarl.algorithms.updates import given_texts, mini_batches, on_policy
from megarl.algorithms.weights import rollout_weights
from megarl.batching.batcher import Batcher, Shipment
from megarl.config.algorithm import AlgorithmConfig
from megarl.errors import UserError
from megarl.model.trainer import Trainer
from megarl.records import Sample
from megarl.reference.external import ExternalReference
from megarl.tracking.rates import forward_cost
from megarl.tracking.tally import Tally

_SKIPS_THAT_END_A_RUN = 3


class Learner:
    """Every method is a collective."""

    def __init__(
        self,
        config: AlgorithmConfig,
        trainer: Trainer,
        batcher: Batcher,
        max_new_tokens: int,
        ready_trainer: Callable[[], None],
        external_reference: ExternalReference | None = None,
    ) -> None:
        self._external_reference = external_reference
        self._config, self._max_new_tokens, self._ready_trainer = config, max_new_tokens, ready_trainer
        self.trainer, self.batcher = trainer, batcher
        self.version = 0  # steps trained
        self.skipped_in_a_row = 0
        self.kl_coef = config.kl_coef
        self.reward_moments = RunningMoments()

    def new_batch(self, tally: Tally) -> Batch:
        def scorer(samples: Sequence[Sample], quantity: str) -> None:
            self._score(samples, quantity, tally)

        return Batch(self.batcher.world, scorer, self.version, self._max_new_tokens)

    def learn(self, batch: Batch, selection: Selection, lr: float, tally: Tally) -> dict[str, float]:
        """Makes a step's updates. Returns the metrics that all ranks know, and tallies the others."""
        self._ready_trainer()
        config, loss = self._config, Loss(self._config, self.kl_coef)
        kept, metrics = selection.kept, {"lr": lr}
        # Weights come first: one that reads the entropy gets the old logprobs and values in the same pass.
        weights = rollout_weights(batch, kept, config)
        # Best-of-N must not centre or scale the best by each other, so it applies after the advantages.
        assign_advantages(batch, selection.candidates, config, self._reward_scale(batch), self.kl_coef)
        if config.weights and kept.any():
            metrics |= {
                f"weight/{name}": float(getattr(np, name)(weights[kept])) for name in ("min", "max", "std")
            }
        if config.has_reference:
            metrics |= self._adapt_kl_coef(batch, kept)
        first, *later = turns = mini_batches(batch, kept, weights, config, loss)
        if loss.reads_reference:
            self._score([sample for turn in turns for sample in turn], "reference_logprobs", tally)
        if later:
            self._score([sample for turn in later for sample in turn], "old_logprobs", tally)
        tally.average("clip_rate", 0, count=0)  # logged even when no token is trained
        given, norms = given_texts(batch, config), []
        for update in range(config.updates_per_step):
            turn = update % config.mini_batches
            shipment = self.batcher.distribute(
                [*(turns[turn] if update else map(on_policy, first)), *given[turn]]
            )
            logprobs = self.trainer.compute_gradient(shipment.batches, loss, tally)
            self._tally_flops(shipment, 3, tally)  # the backward pass costs two forward ones
            if update == 0 and config.epochs > 1:
                # The first update has scored its rollouts with the old policy anyway.
                for sample, known in zip(first, self.batcher.bring_back(shipment, logprobs), strict=False):
                    sample.per_token["old_logprobs"] = known["logprobs"]
            norms.append(self._update(lr))
        self.version += 1
        finite = list(filter(math.isfinite, norms))
        mean_norm = sum(finite) / len(finite) if finite else math.nan
        return metrics | {"grad_norm": mean_norm, "updates/skipped": len(norms) - len(finite)}

    def _update(self, lr: float) -> float:
        norm = self.trainer.apply_gradient(lr)
        self.skipped_in_a_row = 0 if math.isfinite(norm) else self.skipped_in_a_row + 1
        if self.skipped_in_a_row >= _SKIPS_THAT_END_A_RUN:
            raise UserError(
                f"The gradient was not finite in {self.skipped_in_a_row} updates in a row, the last in step "
                f"{self.version + 1}. Lower optimizer.lr, and check any loss terms of yours."
            )
        return norm

    def _score(self, samples: Sequence[Sample], quantity: str, tally: Tally) -> None:
        """Only called before a step's first update, so the policy is the old one."""
        if quantity == "reference_logprobs" and not self._config.has_reference:
            raise UserError("The metric kl needs a reference model. Set algorithm.kl_coef.")
        if quantity == "old_values" and not self._config.value_coef:
            raise UserError("The metric value_error needs a value head. Set algorithm.value_coef.")
        missing = [sample for sample in samples if quantity not in sample.per_token]
        if quantity == "reference_logprobs" and self._external_reference:
            self._external_reference.score(missing)
            self.batcher.world.barrier()  # else ranks could wait for a slow answer in a tensor collective
            return
        shipment = self.batcher.distribute(missing)
        if shipment.is_empty:
            return
        self._ready_trainer()
        model = quantity.partition("_")[0]
        scores = self.trainer.score(shipment.batches, model == "reference", quantity == "old_entropy", tally)
        self._tally_flops(shipment, 1, tally)
        for sample, known in zip(missing, self.batcher.bring_back(shipment, scores), strict=True):
            sample.per_token.update({f"{model}_{name}": values for name, values in known.items()})

    def _tally_flops(self, shipment: Shipment, passes: int, tally: Tally) -> None:
        if self.batcher.world.speaks_for_replica:
            tally.add("flops", passes * forward_cost(shipment.batches, self.batcher.flops))

    def _reward_scale(self, batch: Batch) -> float:
        if self._config.reward_scale != "running":
            return self._config.reward_scale
        self.reward_moments.add(batch["reward"])
        return self.reward_moments.scale

    def _adapt_kl_coef(self, batch: Batch, kept: np.ndarray) -> dict[str, float]:
        """Sets the coefficient of the next step."""
        config, metrics = self._config, {"kl/coef": self.kl_coef}
        if (config.kl_target or config.has_kl_in_reward) and kept.any():
            batch.score("old_logprobs", "reference_logprobs", mask=kept)
            sums = batch.column(lambda entry: log_ratio_to_reference(entry.sample).sum(), kept)
            metrics["kl/per_rollout"] = kl = float(sums[kept].mean())
            if config.kl_target:
                self.kl_coef = adapted_kl_coef(
                    self.kl_coef, kl, config.kl_target, int(kept.sum()), config.kl_horizon
                )
        return metrics
