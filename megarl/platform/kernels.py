"""The operations whose best form depends on the device."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_CPU_VOCABULARY_BLOCK = 2048  # rows of the head that stay in cache once widened to FP32
_ROWS_WORTH_WIDENING = 3
_FEW_ROWS = 128  # up to here, MKL is about twice as fast with the weight on the left

type Rotate = Callable[[Tensor, Tensor, Tensor], Tensor]


@contextmanager
def _bf16_products_on_cpu() -> Iterator[None]:
    """Multiplies FP32 tensors at BF16 speed, with FP32 sums. Nothing is lost if they hold BF16 values."""
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, matmul.fp32_precision = matmul.fp32_precision, "bf16"
    try:
        yield
    finally:
        matmul.fp32_precision = before


def fp32_logits(hidden: Tensor, weight: Tensor) -> Tensor:
    """`hidden @ weight.T`, in FP32 out of the matmul. Widening a BF16 product would recover nothing."""
    if weight.dtype == torch.float32:
        return hidden @ weight.T
    if weight.is_cuda:
        return torch.mm(hidden, weight.T, out_dtype=torch.float32)
    wide = hidden.float()
    logits = wide.new_empty(len(hidden), len(weight))
    blocks = zip(weight.split(_CPU_VOCABULARY_BLOCK), logits.split(_CPU_VOCABULARY_BLOCK, dim=1), strict=True)
    with _bf16_products_on_cpu():
        for rows, out in blocks:
            _wide_product(wide, rows.float().T, out)
    return logits


def _wide_product(left: Tensor, right: Tensor, out: Tensor) -> Tensor:
    """Through the form of `mm` that has `out`, which is another operator and stays torch's own."""
    if len(left) <= _FEW_ROWS:
        return out.copy_(torch.mm(right.T, left.T, out=left.new_empty(0)).T)
    if out.dtype == left.dtype:
        return torch.mm(left, right, out=out)
    return out.copy_(torch.mm(left, right, out=left.new_empty(0)))


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds `left @ right` to the FP32 `total`, without rounding the product to the factors' dtype."""
    if left.dtype == torch.float32:
        total.addmm_(left, right)
    elif left.is_cuda:
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        wide = right.float()
        with _bf16_products_on_cpu():
            for rows, out in zip(
                left.split(_CPU_VOCABULARY_BLOCK), total.split(_CPU_VOCABULARY_BLOCK), strict=True
            ):
                out.addmm_(rows.float(), wide)


@cache
def cpu_lacks_bf16() -> bool:
    return not torch.ops.mkldnn._is_mkldnn_bf16_supported()


@cache
def widen_bf16_products_on_cpu() -> torch.library.Library:
    """For a CPU without AVX-512, where some of torch's BF16 products are 25 times slower than FP32 ones.

    The result is the same: FP32 sums, rounded once. It holds while the returned object lives.
    """

    def product(left: Tensor, right: Tensor) -> Tensor:
        if left.dtype == right.dtype == torch.bfloat16 and len(left) >= _ROWS_WORTH_WIDENING:
            return _wide_product(left.float(), right.float(), left.new_empty(len(left), right.shape[1]))
        return torch.mm(left, right, out=left.new_empty(0))

    library = torch.library.Library("aten", "IMPL")
    library.impl("mm", product, "CPU")
    return library


def lean_rms_norm(rows: Tensor, weight: Tensor, eps: float | None) -> Tensor:
    """On a CPU, torch's norm would keep two FP32 copies of `rows` for its backward pass."""
    arguments = rows, weight.shape, weight, eps
    if rows.is_cpu and torch.is_grad_enabled():
        return checkpoint(F.rms_norm, *arguments, use_reentrant=False, preserve_rng_state=False)
    return F.rms_norm(*arguments)


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """RoPE on [tokens, heads, width], rounded once. The others are FP32, and [tokens, 1, half the width]."""
    first, second = heads.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)


def sample_rows(logits: Tensor, uniforms: Tensor) -> Tensor:
    """One id from each row's softmax, by inverting its distribution at a number in [0, 1)."""
    cumulative = logits.softmax(dim=-1).cumsum(dim=-1, dtype=torch.float64)
    return torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)[:, 0]
