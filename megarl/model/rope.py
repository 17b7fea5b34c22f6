"""Rotary position embeddings by each token's depth in the tree. Megatron's own count along the packed row."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS


class Turns(NamedTuple):
    """Made once for all layers. Each is FP32, and [tokens, 1, half a head's width]."""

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


def rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`heads` is [tokens, heads, width]. It is rounded once, at the end."""
    first, second = heads.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(heads.dtype)


type Rotate = Callable[[Tensor, Tensor, Tensor], Tensor]
