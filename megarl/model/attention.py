"""Attention over a packed prefix tree, in the place of Megatron's `core_attention`."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import all_to_all
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from megarl.batching.packing import Segments
from megarl.model.rope import Rotation, Turns
from megarl.platform.kernels import Rotate

type Attend = Callable[[Tensor, Tensor, Tensor, Segments], Tensor]


def tree_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments, attend: Attend) -> Tensor:
    """Shapes are [tokens, heads, width]. Once a branch's keys are gathered, it is a plain causal suffix."""
    gathered = [_Gather.apply(source, segments.key_index) for source in (key, value)]
    with _gathering_again(dict(zip(gathered, (key, value), strict=True)), segments):
        return attend(query, gathered[0], gathered[1], segments)


class _Gather(torch.autograd.Function):
    """`index_select`, whose own gradient would on a GPU be summed in BF16 and in no fixed order."""

    @staticmethod
    def forward(ctx: Any, source: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.shape = index, source.shape
        return source.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        total = torch.ops.aten.embedding_dense_backward(
            grad.flatten(1).float(), ctx.index, ctx.shape[0], -1, False
        )
        return total.view(ctx.shape).to(grad.dtype), None


def _gathering_again(sources: dict[Tensor, Tensor], segments: Segments) -> saved_tensors_hooks:
    """Keeps the gathered copies out of what is saved for the backward pass, which gathers them again.

    They hold a prompt once for each of its branches. Saved in every layer, they could outweigh all else.
    """
    again = {
        copy.untyped_storage().data_ptr(): cache(partial(source.detach().index_select, 0, segments.key_index))
        for copy, source in sources.items()
    }

    def pack(tensor: Tensor) -> Callable[[], Tensor]:
        if (gather := again.get(tensor.untyped_storage().data_ptr())) is None:
            return tensor.detach().detach
        view = tensor.shape, tensor.stride(), tensor.storage_offset()
        return lambda: gather().as_strided(*view)

    return saved_tensors_hooks(pack, lambda restore: restore())


@dataclass
class TreeParams(PackedSeqParams):
    """Carries the tree through Megatron's layers, and through their recomputation."""

    segments: Segments | None = None
    turns: Turns | None = None


class TreeAttention(torch.nn.Module):
    """Under context parallelism, ranks swap their slices of the tokens for slices of the heads, and back."""

    def __init__(self, attend: Attend, rotate: Rotate, context: dist.ProcessGroup, **unused: Any) -> None:
        super().__init__()
        self._attend, self._rotate, self._context = attend, rotate, context

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: None,
        packed_seq_params: TreeParams,
        **unused: Any,
    ) -> Tensor:
        """Shapes are [tokens, 1, heads, width]."""
        ranks, segments, turns = self._context.size(), packed_seq_params.segments, packed_seq_params.turns
        assert segments is not None and turns is not None
        query, key = (Rotation.apply(tensor.squeeze(1), turns, self._rotate) for tensor in (query, key))
        query, key, value = map(self._by_heads, (query, key, value.squeeze(1)))
        out = tree_attention(query, key, value, segments, self._attend)
        if ranks > 1:
            out = all_to_all(self._context, out).unflatten(0, (ranks, -1)).transpose(0, 1)
        return out.flatten(1).unsqueeze(1)

    def _by_heads(self, tensor: Tensor) -> Tensor:
        ranks, heads = self._context.size(), tensor.shape[1]
        if ranks == 1:
            return tensor
        # Key heads that do not divide among the ranks are repeated until they do.
        tensor = tensor.repeat_interleave(math.lcm(heads, ranks) // heads, dim=1)
        return all_to_all(self._context, tensor.unflatten(1, (ranks, -1)).transpose(0, 1).flatten(0, 1))
