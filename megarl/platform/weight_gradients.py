"""Lets Megatron's linear layers add a weight's gradient to its FP32 sum inside the matmul, without apex.

Else the product is written out, rounded to the model's dtype, and read again to be added.
"""

from types import SimpleNamespace

from torch import Tensor

from megarl.platform.kernels import add_product
from megarl.platform.stack import Stack


def _accumulate(inputs: Tensor, output_grad: Tensor, total: Tensor) -> None:
    add_product(total, output_grad.T, inputs)


def prepare_fusion(stack: Stack) -> None:
    from megatron.core.fusions import fused_embedding_wgrad
    from megatron.core.tensor_parallel import layers

    # The same setting turns on a Triton kernel for embeddings, even where there is no compiler to launch it.
    fused_embedding_wgrad.HAVE_TRITON = stack.triton
    if not stack.apex:
        layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=_accumulate)
        layers._grad_accum_fusion_available = True
