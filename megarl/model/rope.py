"""Rotary position embeddings by each token's depth in the tree. Megatron's own count along the packed row."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from megarl.platform.kernels import Rotate


class Turns(NamedTuple):
    """Made once for all layers."""

    cos: Tensor
    sin: Tensor

    @classmethod
    def at(cls, positions: Tensor, frequencies: Tensor) -> "Turns":
        angles = positions[:, None, None] * frequencies
        return cls(angles.cos(), angles.sin())


def rope_frequencies(config: Any) -> Tensor:
    rope = config.rope_parameters
    if rope["rope_type"] != "default":
        return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)[0]
    return 1.0 / rope["rope_theta"] ** (torch.arange(0, config.head_dim, 2) / config.head_dim)


class Rotation(torch.autograd.Function):
    """A rotation's gradient is turned back by the same angles, so no activation is saved."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, turns: Turns, rotate: Rotate) -> Tensor:
        ctx.turns, ctx.rotate = turns, rotate
        return rotate(heads, turns.cos, turns.sin)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.rotate(grad, ctx.turns.cos, -ctx.turns.sin), None, None
