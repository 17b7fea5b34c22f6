"""Lets Megatron's linear layers add a weight's gradient to its FP32 sum inside the matmul, without apex.

Else the product is written out, rounded to the model's dtype, and read again to be added.
"""

from types import SimpleNamespace

from torch import Tensor

from megarl.platform.kernels import add_product


def _accumulate(inputs: Tensor, output_grad: Tensor, total: Tensor) -> None:
    add_product(total, output_grad.T, inputs)


def stand_in_for_apex() -> None:
    from megatron.core.tensor_parallel import layers

    layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=_accumulate)
    layers._grad_accum_fusion_available = True
