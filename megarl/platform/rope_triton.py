"""RoPE in one pass over the heads, where torch takes eight."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def rotate_with_triton(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """As `kernels.rotate`. Tokens and heads may have any strides, since keys are a view of a wider matmul."""
    heads = heads if heads.stride(2) == 1 else heads.contiguous()
    (tokens, count, width), out = heads.shape, torch.empty_like(heads, memory_format=torch.contiguous_format)
    block = triton.next_power_of_2(count), triton.next_power_of_2(width // 2)
    turn_heads[(tokens,)](heads, out, cos, sin, *heads.stride()[:2], count, width // 2, *block)
    return out


@triton.jit
def turn_heads(
    heads: tl.tensor,
    out: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    token_stride: tl.tensor,
    head_stride: tl.tensor,
    count: tl.constexpr,
    half: tl.constexpr,
    block_heads: tl.constexpr,
    block_half: tl.constexpr,
) -> None:
    """A program per token."""
    token = tl.program_id(0).to(tl.int64)
    head, pair = tl.arange(0, block_heads)[:, None].to(tl.int64), tl.arange(0, block_half)[None, :]
    is_there = (head < count) & (pair < half)
    source = heads + token * token_stride + head * head_stride + pair
    first, second = tl.load(source, is_there).to(tl.float32), tl.load(source + half, is_there).to(tl.float32)
    cosine = tl.load(cos + token * half + pair, pair < half)
    sine = tl.load(sin + token * half + pair, pair < half)
    target = out + (token * count + head) * 2 * half + pair
    tl.store(target, (first * cosine - second * sine).to(out.dtype.element_ty), is_there)
    tl.store(target + half, (second * cosine + first * sine).to(out.dtype.element_ty), is_there)
