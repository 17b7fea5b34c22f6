"""Describes a model to Megatron: its sizes, and the layers to build it from."""

import re
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
from megatron.core.ops.norm.torch_norm import WrappedTorchNorm
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from megarl.config.parallel import ParallelConfig
from megarl.model.attention import TreeAttention
from megarl.platform.kernels import lean_rms_norm
from megarl.platform.stack import Stack
from megarl.platform.weight_gradients import prepare_fusion
from megarl.runtime.world import World
from megarl.weights.architectures import ARCHITECTURES
from megarl.weights.source import SourceModel

# Transformer Engine moves a norm into the layer after it, and groups the experts.
_PLAIN_NAMES = {
    r"self_attention\.linear_qkv\.layer_norm_weight": "input_layernorm.weight",
    r"mlp\.linear_fc1\.layer_norm_weight": "pre_mlp_layernorm.weight",
    r"experts\.(linear_fc\d)\.weight(\d+)": r"experts.local_experts.\2.\1.weight",
}
_RECOMPUTE_EACH_LAYER = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}


def plain_name(name: str) -> str:
    """What a parameter is called in Megatron's plain layers."""
    for pattern, replacement in _PLAIN_NAMES.items():
        name = re.sub(pattern, replacement, name)
    return name


class _Norm(torch.nn.RMSNorm):
    """Megatron's plain norm refuses sequence parallelism, which only needs its gradient summed."""

    def __init__(self, config: TransformerConfig, hidden_size: int, eps: float, **unused: Any) -> None:
        super().__init__(hidden_size, eps=eps)
        vars(self.weight)["sequence_parallel"] = config.sequence_parallel

    def forward(self, x: Tensor) -> Tensor:
        return lean_rms_norm(x, self.weight, self.eps)


def transformer_config(source: SourceModel, parallel: ParallelConfig, stack: Stack) -> TransformerConfig:
    """Context parallelism is not in it: only megarl's attention and head need to know."""
    model, has_engine = source.config, stack.transformer_engine
    stages = [["decoder"] * count for count in parallel.stage_layers(model.num_hidden_layers)]
    stages[0].insert(0, "embedding")
    stages[-1].append("loss")
    return TransformerConfig(
        num_layers=model.num_hidden_layers,
        hidden_size=model.hidden_size,
        ffn_hidden_size=model.intermediate_size,
        num_attention_heads=model.num_attention_heads,
        num_query_groups=model.num_key_value_heads,
        kv_channels=model.head_dim,
        normalization="RMSNorm",
        layernorm_epsilon=model.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=F.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        perform_initialization=False,
        bf16=source.dtype == torch.bfloat16,
        params_dtype=source.dtype,
        pipeline_dtype=source.dtype,
        tensor_model_parallel_size=parallel.tensor,
        sequence_parallel=parallel.tensor > 1,
        pipeline_model_parallel_size=parallel.pipeline,
        pipeline_model_parallel_layout=stages if parallel.pipeline > 1 else None,
        expert_model_parallel_size=parallel.expert,
        expert_tensor_parallel_size=1,
        variable_seq_lengths=True,
        moe_token_dispatcher_type="alltoall",  # variable lengths demand it, even of a dense model
        # Stops Megatron from averaging over micro-batches and replicas. The loss has its own denominators.
        calculate_per_token_loss=True,
        transformer_impl="transformer_engine" if has_engine else "local",
        bias_activation_fusion=has_engine or stack.triton,
        moe_grouped_gemm=has_engine,
        moe_permute_fusion=has_engine,
        gradient_accumulation_fusion=True,
        **(_RECOMPUTE_EACH_LAYER if parallel.recompute else {}),
        **ARCHITECTURES[model.model_type].megatron_options(model),
    )


def block_spec(config: TransformerConfig, chunk: int | None, world: World, stack: Stack) -> Any:
    block = get_gpt_decoder_block_spec(config, stack.transformer_engine, "RMSNorm", vp_stage=chunk)
    prepare_fusion(stack)
    holders = [block]
    for layer in block.layer_specs:
        attention = layer.submodules.self_attention.submodules
        attention.core_attention = partial(TreeAttention, stack.attend, stack.rotate, world.context_group)
        holders += [layer.submodules, attention]
    for holder in holders:
        vars(holder).update({name: _Norm for name, part in vars(holder).items() if part is WrappedTorchNorm})
    return block
