"""Torch stand-ins for the CPU kernels that the official vLLM wheel lacks.

The scheduler, the models and the weight loaders remain vLLM's own.
"""

import os
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megarl.platform.kernels import fp32_logits
from megarl.platform.vllm_cpu_attention import BLOCK_TOKENS, attend, write_cache
from megarl.platform.vllm_cpu_batch import OPERATORS


def _apply_head(processor: Any, head: Any, hidden: Tensor, bias: None) -> Tensor:
    """vLLM's own FP32 head would widen the whole weight for every token."""
    return fp32_logits(hidden, head.weight)


def _run_experts(
    out: Tensor,
    hidden: Tensor,
    inward: Tensor,
    outward: Tensor,
    _: None,
    __: None,
    gates: Tensor,
    chosen: Tensor,
    *rest: Any,
) -> None:
    total = torch.zeros_like(hidden, dtype=torch.float32)
    for expert in chosen.unique():
        rows, slots = torch.where(chosen == expert)
        gate, up = (hidden[rows] @ inward[expert].T).chunk(2, dim=1)
        total[rows] += (F.silu(gate) * up) @ outward[expert].T * gates[rows, slots, None]
    out.copy_(total)


@cache
def install() -> None:
    """Must run before vLLM is imported, since the import picks the platform."""
    os.environ["VLLM_TARGET_DEVICE"] = "cpu"
    # On x86, vLLM refuses to start without Triton, which it takes for usable only when this is empty.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    operators: Any = torch.ops._C
    operators.init_cpu_memory_env = lambda nodes: None
    for name, stand_in in OPERATORS.items():
        setattr(operators, name, stand_in)
    operators.get_scheduler_metadata = lambda *unused: None
    operators.prepack_moe_weight = lambda weight, packed, isa: packed.copy_(weight)
    operators.cpu_fused_moe = _run_experts

    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
    from vllm.model_executor.layers.logits_processor import LogitsProcessor
    from vllm.platforms.cpu import CpuPlatform
    from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl
    from vllm.v1.sample.ops import topk_topp_sampler

    # Its other model runner would really call Triton.
    CpuPlatform.uses_standalone_cpu_model_runner = classmethod(lambda cls: True)
    topk_topp_sampler.HAS_TRITON = False
    topk_topp_sampler.apply_top_k_top_p_cpu = topk_topp_sampler.apply_top_k_top_p_pytorch
    CPUAttentionBackend.get_supported_head_sizes = classmethod(lambda cls: [])  # empty means any
    CPUAttentionBackend.get_supported_kernel_block_sizes = staticmethod(lambda *unused: [BLOCK_TOKENS])
    CPUAttentionBackendImpl.do_kv_cache_update = write_cache
    CPUAttentionBackendImpl.forward = attend
    CPUUnquantizedExperts._pad_moe_intermediate = lambda experts, layer: None  # a reload could not undo it
    LogitsProcessor._apply_head = _apply_head
