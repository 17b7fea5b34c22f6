"""Stops a run whose engine and trainer no longer compute the same model."""

from collections.abc import Iterable

from megarl.config.schema import RunConfig

MISMATCH = "mismatch/logprob_abs_mean"
_CAUSES = """\
  - The policy is collapsing, which magnifies rounding. Look at grad_norm and entropy; lower optimizer.lr.
  - A mixture of experts routes differently in the two. If reward still rises, raise the limit.
  - If it is there from step 1, they read the model's config.json differently, or a kernel is wrong. Try
    rollout.engine=transformers, model.dtype=float32 and other choices in the kernels section.
  - If it grows from step 2, the engine keeps old weights. Check that vLLM is the version that megarl pins."""


class MismatchGuard:
    """Every rank sees the same gaps, and so stops at the same step."""

    def __init__(self, config: RunConfig, earlier_gaps: Iterable[float | None] = ()) -> None:
        self._limit, self._patience = config.max_mismatch, config.mismatch_steps
        self._streak = 0
        for gap in earlier_gaps:
            self.complaint(gap or 0)

    @property
    def has_complained_before(self) -> bool:
        return self._streak > self._patience

    def complaint(self, gap: float) -> str | None:
        """Call it once for each step."""
        if self._limit is None or not gap > 0:  # a step that compared no token says nothing either way
            return None
        self._streak = self._streak + 1 if gap > self._limit else 0
        if self._streak < self._patience:
            return None
        return (
            f"The engine's and the trainer's logprobs differed by more than {self._limit:g} in "
            f"{self._streak} steps in a row, last by {gap:.3g}, so the samples do not come from the model "
            f"that is being trained. Likely causes:\n{_CAUSES}\n"
            "To go on regardless, raise run.max_mismatch or set it to null."
        )
