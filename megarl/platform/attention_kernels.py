"""Causal attention over the branches of a packed row, through each library that offers it.

Shapes are [tokens, heads, width]. Keys and values are already gathered and may have fewer heads than the
queries. A branch's last query is aligned with its last key.
"""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.batching.packing import Segments
from megarl.platform.cpu_attention import suffix_attention

type Attend = Callable[[Tensor, Tensor, Tensor, Segments], Tensor]


def flash_attention(
    varlen_func: Callable[..., Any], query: Tensor, key: Tensor, value: Tensor, segments: Segments
) -> Tensor:
    """Through the `flash_attn_varlen_func` of FlashAttention 2, 3 or 4. They agree on names, not on order."""
    out = varlen_func(
        q=query,
        k=key,
        v=value,
        cu_seqlens_q=segments.query_offsets,
        cu_seqlens_k=segments.key_offsets,
        max_seqlen_q=max(segments.query_lengths),
        max_seqlen_k=max(segments.key_lengths),
        causal=True,
    )
    return out[0] if isinstance(out, tuple) else out  # some versions add the log-sum-exp unasked


def varlen_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> Tensor:
    """Torch's own copy of FlashAttention 2, for BF16 on Ampere or later."""
    from torch.nn.attention.varlen import varlen_attn

    out = varlen_attn(
        query,
        key,
        value,
        segments.query_offsets,
        segments.key_offsets,
        max(segments.query_lengths),
        max(segments.key_lengths),
        window_size=(-1, 0),  # causal. A list would not be recognised as that
        **_allowing_fewer_key_heads(varlen_attn),
    )
    assert isinstance(out, Tensor)
    return out


@cache
def _allowing_fewer_key_heads(varlen_attn: Callable[..., Any]) -> dict[str, Any]:
    """The kernel always allows them. `enable_gqa` only lifts a check, and torch 2.11 has neither."""
    return {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def efficient_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> Tensor:
    """Torch's memory-efficient kernel, for FP32 and for GPUs before Ampere, where it has no BF16."""
    return _by_branch(_efficient_suffix, query.float(), key.float(), value.float(), segments).to(query.dtype)


def _efficient_suffix(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    from torch.nn.attention.bias import causal_lower_right

    causal = causal_lower_right(len(query), len(key))
    # With `enable_gqa` torch would pass this kernel over and build the dense mask. So each key head becomes
    # an item of the batch, whose heads are views of it.
    query = query.unflatten(1, (key.shape[1], -1)).permute(1, 2, 0, 3)
    key, value = (t.transpose(0, 1).unsqueeze(1).expand(-1, query.shape[1], -1, -1) for t in (key, value))
    return F.scaled_dot_product_attention(query, key, value, causal).permute(2, 0, 1, 3).flatten(1, 2)


def cpu_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> Tensor:
    return _by_branch(suffix_attention, query, key, value, segments)


def _by_branch(
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
) -> Tensor:
    keys, values = key.split(segments.key_lengths), value.split(segments.key_lengths)
    return torch.cat(list(map(attend, query.split(segments.query_lengths), keys, values)))
