"""A torch stand-in for vLLM's paged attention on a CPU, where reading the cache costs more than the sums.

So neighbouring requests, which are mostly samples of one prompt, read their shared slots once.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megarl.platform.cpu_attention import attention_dtype, masked_attention, suffix_attention

BLOCK_TOKENS = 4  # a prompt is shared between its samples in whole blocks
_BUNDLE_REQUESTS = 8


class _Bundle(NamedTuple):
    rows: Tensor  # of its queries in the batch
    slots: Tensor  # of its keys in the cache
    mask: Tensor | None  # to add to the scores. None for one request's many tokens, which are plainly causal


def write_cache(backend: Any, layer: Any, key: Tensor, value: Tensor, cache: Tensor, slots: Tensor) -> None:
    _by_slot(cache)[slots] = torch.stack([key, value], dim=1)[: len(slots)]


def attend(
    backend: Any,
    layer: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: Tensor,
    batch: Any,
    output: Tensor,
    **unused: Any,
) -> Tensor:
    if batch is None:  # a warm-up pass
        return output
    dtype = attention_dtype(query)
    if not hasattr(batch, "bundles"):  # all layers get the same object
        batch.bundles = _bundles(batch, cache.shape[2], query.shape[1] // key.shape[1], dtype)
    for rows, slots, mask in batch.bundles:
        queries, (keys, values) = query[rows], _by_slot(cache).index_select(0, slots).to(dtype).unbind(1)
        if mask is None:
            attended = suffix_attention(queries.to(dtype), keys, values, backend.scale)
        else:
            attended = masked_attention(queries.to(dtype), keys, values, mask, backend.scale)
        output[rows] = attended.to(output.dtype)
    return output


def _by_slot(cache: Tensor) -> Tensor:
    """A layer's cache as [slots, 2, heads, width]. Nothing else reads it, so any order will do."""
    _, heads, _, two_widths = cache.shape
    return cache.view(-1, 2, heads, two_widths // 2)


def _bundles(batch: Any, block: int, heads_per_key: int, dtype: torch.dtype) -> list[_Bundle]:
    offsets, table = batch.query_start_loc.tolist(), batch.block_table.numpy().astype(np.int64)
    bundles, short = [], []
    for request, length in enumerate(batch.seq_lens.tolist()):
        rows, places = torch.arange(offsets[request], offsets[request + 1]), np.arange(length)
        slots = table[request, places // block] * block + places % block
        if len(rows) > block:
            bundles.append(_Bundle(rows, torch.from_numpy(slots), None))
        else:
            short.append((rows, slots))
    for start in range(0, len(short), _BUNDLE_REQUESTS):
        members = short[start : start + _BUNDLE_REQUESTS]
        every_slot = np.concatenate([slots for _, slots in members])
        # In the order of first use, so that the sums do not depend on which blocks happened to be free.
        shared = every_slot[np.sort(np.unique(every_slot, return_index=True)[1])]
        column_of = np.empty(shared.max() + 1, np.int64)
        column_of[shared] = np.arange(len(shared))
        histories = [
            slots[: len(slots) - later] for rows, slots in members for later in reversed(range(len(rows)))
        ]
        mask = np.full((len(histories), len(shared)), -np.inf, np.float32)
        for row, history in zip(mask, histories, strict=True):
            row[column_of[history]] = 0
        rows = torch.cat([rows for rows, _ in members])
        by_head = torch.from_numpy(mask).to(dtype).repeat_interleave(heads_per_key, dim=0)
        bundles.append(_Bundle(rows, torch.from_numpy(shared), by_head))
    return bundles
