"""Attention on a CPU, for the trainer and the engine. Shapes are [tokens, heads, width]."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.platform.kernels import cpu_lacks_bf16

# Torch's kernel skips hidden keys only by the 512, and none under a mask. So queries go in a few at a time.
_QUERIES_AT_A_TIME = 128


def attention_dtype(query: Tensor) -> torch.dtype:
    """A CPU that lacks BF16 attends five times faster in FP32."""
    return torch.float32 if query.dtype == torch.bfloat16 and cpu_lacks_bf16() else query.dtype


def masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float | None) -> Tensor:
    """`mask` is added to the scores. It has a row for each token and each query head of a key head.

    Those heads go in as the key head's several queries, which is far faster than torch's own GQA.
    """
    folded = query.unflatten(1, (key.shape[1], -1)).transpose(0, 1).flatten(1, 2)
    key, value = key.transpose(0, 1), value.transpose(0, 1)
    out = F.scaled_dot_product_attention(folded[None], key[None], value[None], mask, scale=scale)
    return out[0].unflatten(1, (len(query), -1)).transpose(0, 1).flatten(1, 2)


def suffix_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None = None) -> Tensor:
    """Causal attention of a sequence's last tokens over all of it."""
    dtype, heads_per_key = attention_dtype(query), query.shape[1] // key.shape[1]
    key, value, seen, outs = key.to(dtype), value.to(dtype), len(key) - len(query), []
    causal = _causal_mask(1 << len(key).bit_length(), heads_per_key, dtype)
    for queries in query.to(dtype).split(_QUERIES_AT_A_TIME):
        seen += len(queries)
        mask = causal[-len(queries) * heads_per_key :, -seen:]
        outs.append(masked_attention(queries, key[:seen], value[:seen], mask, scale))
    return torch.cat(outs).to(query.dtype)


@cache
@torch.inference_mode(False)  # the engine may be first to ask for it, and the trainer saves it
def _causal_mask(keys: int, heads_per_key: int, dtype: torch.dtype) -> Tensor:
    """Each corner at its lower right is a causal mask too, so all layers and lengths share it."""
    hidden = torch.full((_QUERIES_AT_A_TIME, keys), -torch.inf, dtype=dtype)
    return hidden.triu(keys - _QUERIES_AT_A_TIME + 1).repeat_interleave(heads_per_key, dim=0)
