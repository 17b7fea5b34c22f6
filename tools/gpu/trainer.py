"""One update of a 1.7B Qwen3 with random weights, beside transformers on the same rollouts."""

import gc
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megarl.records import Group
from tools.bench.shapes import Shape
from tools.bench.update import random_groups, start_updates
from tools.gpu.common import Checks, Skipped, median_ms, require_installed

QWEN3_1_7B = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
TINY = dict(zip(QWEN3_1_7B, (128, 32, 64, 2, 4, 2, 16), strict=True))
WORKLOADS = {"cuda": (QWEN3_1_7B, Shape(4, 1024, 512, samples=16)), "cpu": (TINY, Shape(2, 16, 8, samples=4))}
PEER_SEQUENCES = 8  # in one of its micro-batches, which then holds more tokens than one of megarl's


def checks(device: torch.device) -> Checks:
    return {
        "transformers with Liger and packed FlashAttention": partial(_peer, device),
        "megarl": partial(_megarl, device),
    }


def _groups(device: torch.device) -> list[Group]:
    model, shape = WORKLOADS[device.type]
    return random_groups(shape, model["vocab_size"])


@cache
def model_folder(device: torch.device) -> tempfile.TemporaryDirectory[str]:
    import transformers

    transformers.logging.disable_progress_bar()
    config = transformers.Qwen3Config(**WORKLOADS[device.type][0], tie_word_embeddings=True)
    folder = tempfile.TemporaryDirectory()
    with device:
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(
            folder.name
        )
    return folder


def _measure(update: Callable[[], object], device: torch.device) -> tuple[float, str]:
    gc.collect()
    if device.type != "cuda":
        return (milliseconds := median_ms(update, device)), f"{milliseconds:.0f} ms"
    torch.cuda.reset_peak_memory_stats()
    milliseconds = median_ms(update, device)
    return milliseconds, f"{milliseconds:.0f} ms, {torch.cuda.max_memory_allocated() / 1e9:.1f} GB"


def _megarl(device: torch.device) -> str:
    require_installed("megatron", "transformers")
    from megarl.platform.gauges import peak_flops

    update = partial(start_updates(model_folder(device).name, device), _groups(device))
    (milliseconds, measured), metrics = _measure(update, device), update()
    rate = metrics["flops"] / milliseconds * 1000
    share = rate / peak_flops(device, torch.bfloat16)
    return f"{measured}, {metrics['tokens/computed']} tokens, {rate / 1e12:.0f} TFLOP/s, {share:.0%} MFU"


def _peer(device: torch.device) -> str:
    """At its fastest: BF16 weights and optimizer state, no recomputation, and plain cross-entropy."""
    require_installed("transformers", "liger_kernel")
    if device.type != "cuda":
        raise Skipped("it needs a GPU")
    import transformers
    from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss, apply_liger_kernel_to_qwen3

    _, prompt_tokens, new_tokens, _ = WORKLOADS[device.type][1]
    length = prompt_tokens + new_tokens
    transformers.AttentionInterface.register("packed", partial(_packed_attention, length))
    apply_liger_kernel_to_qwen3(fused_linear_cross_entropy=False)
    folder = Path(model_folder(device).name)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="packed").to(device)
    optimizer, loss_of = (
        torch.optim.AdamW(model.parameters(), 1e-6, fused=True),
        LigerFusedLinearCrossEntropyLoss(),
    )
    rows = [
        group.draw.task.prompt_ids + r.completion_ids for group in _groups(device) for r in group.rollouts
    ]
    sequences = torch.tensor(rows, device=device)

    def update() -> None:
        for ids in sequences.split(PEER_SEQUENCES):
            positions = torch.arange(length, device=device).repeat(len(ids))[None]
            hidden = model.model(ids.view(1, -1), position_ids=positions, use_cache=False).last_hidden_state
            predictors = hidden.view(len(ids), length, -1)[:, prompt_tokens - 1 : -1].flatten(0, 1)
            loss_of(model.lm_head.weight, predictors, ids[:, prompt_tokens:].flatten()).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return f"{_measure(update, device)[1]}, {sequences.numel()} tokens"


def _packed_attention(length: int, module: Any, *tensors: Tensor, **unused: Any) -> tuple[Tensor, None]:
    """Sequences of one length are a batch, which torch's own FlashAttention takes with no padding."""
    query, key, value = (t[0].unflatten(1, (-1, length)).transpose(0, 1) for t in tensors[:3])
    out = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2).flatten(0, 1)[None], None
