"""The fused head: from hidden states to logprobs and their gradient, a chunk of FP32 logits at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import SimpleNamespace

import torch
import torch.distributed as dist
from torch import Tensor

from megarl.algorithms.context import Scores
from megarl.batching.packing import Targets
from megarl.platform.kernels import add_product, fp32_logits
from megarl.platform.softmax import LOWEST_LOG, LocalSoftmax, TorchSoftmax

CHUNK_LOGITS = {"cpu": 1 << 25, "cuda": 1 << 27}

type LossOfTokens = Callable[[Scores, slice], Tensor]


@dataclass(frozen=True)
class Head:
    """One rank's rows of the output layer. Every method is a collective over the group that holds all."""

    weight: Tensor
    first_id: int  # of its first row
    vocab_size: int  # rows past this one are padding
    temperature: float
    group: dist.ProcessGroup
    chunk_logits: int | None = None
    kernels: type[LocalSoftmax] = field(default=TorchSoftmax, kw_only=True)

    @torch.no_grad()
    def score(self, hidden: Tensor, targets: Targets, entropy: bool = False) -> dict[str, Tensor]:
        """The targets' `logprobs`, and their `entropy` if asked. `hidden` has a row for each place."""
        names = ["logprobs", "entropy"] if entropy else ["logprobs"]
        scores = {name: hidden.new_empty(len(targets.ids), dtype=torch.float32) for name in names}
        for rows, tokens in self._chunks(targets):
            chunk = self._score(hidden, targets, rows, tokens)
            for name in names:
                scores[name][tokens] = getattr(chunk, name)
            del chunk  # or two would be alive at once
        return scores

    def backward(
        self, hidden: Tensor, targets: Targets, loss_of: LossOfTokens, weight_grad: Tensor
    ) -> Tensor:
        """Adds the loss's gradient to `weight_grad`, and returns this rank's part of that for `hidden`.

        The loss must be a sum over tokens. A chunk's gradient is then known as soon as its logits are, and no
        logits are kept or computed again.
        """
        hidden, weight = hidden.detach(), self.weight.detach()
        hidden_grad = torch.empty_like(hidden)
        for rows, tokens in self._chunks(targets):
            chunk = self._score(hidden, targets, rows, tokens)
            _differentiate(loss_of(chunk, tokens))
            logit_grad = chunk.logit_gradient(hidden.dtype)
            del chunk
            hidden_grad[rows] = logit_grad @ weight
            add_product(weight_grad, logit_grad.T, hidden[rows])
            del logit_grad
        return hidden_grad

    def linearised(
        self, hidden: Tensor, targets: Targets, loss_of: LossOfTokens, entropy: bool
    ) -> LossOfTokens:
        """A sum over tokens with the gradient of a loss that couples them. It costs one more matmul."""
        leaves = {
            name: values.requires_grad_() for name, values in self.score(hidden, targets, entropy).items()
        }
        if len(targets.ids):
            _differentiate(loss_of(SimpleNamespace(**leaves), slice(None)))
        slopes = {name: leaf.grad for name, leaf in leaves.items() if leaf.grad is not None}

        def linear_loss(chunk: Scores, tokens: slice) -> Tensor:
            terms = ((getattr(chunk, name) * slope[tokens]).sum() for name, slope in slopes.items())
            return sum(terms, start=chunk.logprobs.new_zeros(()))

        return linear_loss

    def _chunks(self, targets: Targets) -> Iterator[tuple[slice, slice]]:
        size = max((self.chunk_logits or CHUNK_LOGITS[self.weight.device.type]) // len(self.weight), 1)
        for start in range(0, len(targets.places), size):
            stop = min(start + size, len(targets.places))
            yield slice(start, stop), slice(targets.starts[start], targets.starts[stop])

    def _score(self, hidden: Tensor, targets: Targets, rows: slice, tokens: slice) -> "Chunk":
        logits = fp32_logits(hidden[rows], self.weight.detach())
        logits[:, max(self.vocab_size - self.first_id, 0) :] = -torch.inf
        columns = targets.ids[tokens] - self.first_id
        return Chunk(logits, targets.rows[tokens] - rows.start, columns, self)


def _differentiate(loss: Tensor) -> None:
    if loss.requires_grad:  # a user's term may be a constant
        loss.backward()


class Chunk:
    """A softmax over the whole vocabulary, of which this rank holds some columns. It overwrites `logits`.

    `logprobs` and `entropy` have a value per token. They are leaves for autograd: after a loss on them has
    been differentiated, `logit_gradient` carries on from there by hand.
    """

    def __init__(self, logits: Tensor, rows: Tensor, columns: Tensor, head: Head) -> None:
        self._rows, self._temperature, self._group = rows, head.temperature, head.group
        self._columns = columns.clamp(0, logits.shape[1] - 1)
        self._held = self._columns == columns
        chosen = logits[rows, self._columns]
        self._local = head.kernels(logits, head.temperature)
        # Each rank's exps are relative to its own peak. Times `_scale`, they are relative to that of all.
        peaks = self._over_ranks(self._local.peaks.clone(), dist.ReduceOp.MAX)
        self._log_scale = ((self._local.peaks - peaks) / head.temperature).clamp_(min=LOWEST_LOG)
        self._scale = self._log_scale.exp()
        chosen = ((chosen - peaks[rows]) / head.temperature).where(self._held, 0.0)
        sums = self._over_ranks(torch.cat([self._scale * self._local.totals, chosen]))
        self._totals, chosen = sums.split([len(logits), len(rows)])
        self.logprobs = (chosen - self._totals.log()[rows]).requires_grad_()
        self._row_entropy: Tensor | None = None

    @property
    def entropy(self) -> Tensor:
        if self._row_entropy is None:
            # With entr(x) = -x log x, entr(scale x) is scale (entr(x) - x log scale).
            local = self._local.entr_totals() - self._log_scale * self._local.totals
            sums = self._over_ranks(self._scale * local)
            self._row_entropy = (sums / self._totals + self._totals.log()).requires_grad_()
        return self._row_entropy[self._rows]

    @torch.no_grad()
    def logit_gradient(self, dtype: torch.dtype) -> Tensor:
        """Takes the chunk's memory, so it can be called once."""
        token_grad = self.logprobs.grad
        token_grad = torch.zeros_like(self.logprobs) if token_grad is None else token_grad / self._temperature
        share = self._scale / self._totals  # p is share * exps
        # d logprob / d logit is one_hot - p. index_put_ sums in a fixed order on GPUs too.
        of_p = torch.zeros_like(share).index_put_((self._rows,), -token_grad, accumulate=True)
        of_entr = None
        if self._row_entropy is not None and self._row_entropy.grad is not None:
            # d entropy / d logit is -p (log p + entropy), where log p = log exps + log share.
            entropy_grad = self._row_entropy.grad / self._temperature
            of_p += entropy_grad * (self._totals.log() - self._log_scale - self._row_entropy)
            of_entr = entropy_grad * share
        one_hots = self._rows, self._columns, token_grad * self._held
        return self._local.gradient(of_p * share, of_entr, one_hots, dtype)

    def _over_ranks(self, values: Tensor, operation: dist.ReduceOp.RedOpType = dist.ReduceOp.SUM) -> Tensor:
        if self._group.size() > 1:
            dist.all_reduce(values, operation, self._group)
        return values
