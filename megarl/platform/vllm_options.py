"""What vLLM must be told about the device."""

from functools import partial
from typing import Any

import torch

from megarl.platform.kernels import fp32_logits
from megarl.platform.vllm_cpu_attention import BLOCK_TOKENS

_CPU_CACHE_BYTES = 2 << 30


def prepare_vllm(
    device: torch.device, gpu_memory_fraction: float, sequences: int, max_length: int, bytes_per_token: int
) -> dict[str, Any]:
    """Patches vLLM where needed, and returns the engine's arguments. Call it before importing vLLM."""
    if device.type == "cuda":
        return {"enable_sleep_mode": True, "gpu_memory_utilization": gpu_memory_fraction}
    from megarl.platform import vllm_cpu

    vllm_cpu.install()
    per_sequence = (max_length + 2 * BLOCK_TOKENS) * bytes_per_token
    return {
        "enforce_eager": True,
        "compilation_config": {"custom_ops": ["none"]},
        "block_size": BLOCK_TOKENS,
        "kv_cache_memory_bytes": max(min(sequences * per_sequence, _CPU_CACHE_BYTES), per_sequence),
    }


def route_in_fp32(device: torch.device) -> None:
    """As the trainer does. Rounded router logits would tie, and the two would choose different experts."""
    from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
    from vllm.model_executor.models import qwen3_moe

    qwen3_moe.GateLinear = partial(GateLinear, out_dtype=torch.float32)
    if device.type == "cpu":  # where vLLM would only widen the rounded product
        GateLinear.forward = lambda router, hidden: (fp32_logits(hidden, router.weight), None)
