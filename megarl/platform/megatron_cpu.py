"""Lets Megatron-Core, which names CUDA throughout, run on a CPU.

Megatron's modules get a copy of the `torch` namespace in which CUDA means the CPU. Other libraries keep the
real one, apart from two methods of Tensor.
"""

import logging
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from types import ModuleType
from typing import Any

import torch


class _Stream:
    """Also its own event. On a CPU everything has already happened."""

    def _nothing_to_wait_for(self, *others: Any) -> "_Stream":
        return self

    wait_stream = record_event = synchronize = _nothing_to_wait_for


def _altered(module: ModuleType, **replacements: Any) -> ModuleType:
    copy = ModuleType(module.__name__)
    vars(copy).update(vars(module), **replacements)
    return copy


def _on_cpu(create: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def create_on_cpu(*args: Any, pin_memory: bool = False, **kwargs: Any) -> torch.Tensor:
        return create(*args, **kwargs | {"device": "cpu"})

    return create_on_cpu


def _type_as_megatron_expects(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """The optimizer sorts parameters by comparing `type()` with names such as torch.cuda.FloatTensor."""
    result = torch._C.TensorBase.type(tensor, *args, **kwargs)
    if isinstance(result, str) and sys._getframe(1).f_globals["__name__"].startswith("megatron."):
        return result.replace("torch.", "torch.cuda.")
    return result


def _unless_alone(collective: Callable[..., Any]) -> Callable[..., Any]:
    """Megatron's collectives are in place, so one rank has nothing to do. Gloo would copy the model."""
    return lambda *tensors, group, **options: (
        group.size() > 1 and collective(*tensors, group=group, **options)
    )


@cache
def install() -> None:
    # These run only on GPUs. Megatron would take its optimizer from them, and FlashInfer loads for seconds.
    for package in ("transformer_engine", "apex", "amp_C", "flashinfer"):
        sys.modules.setdefault(package, None)  # type: ignore[arg-type]
    # Only modules that are already loaded can be given the copy.
    import megatron.core.models.gpt
    import megatron.core.optimizer
    import megatron.core.pipeline_parallel  # noqa: F401
    from megatron.core.distributed import param_and_grad_buffer as buffers
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import token_dispatcher

    generator = torch.default_generator
    cuda = _altered(
        torch.cuda,
        current_device=lambda: "cpu",
        synchronize=lambda device=None: None,
        is_current_stream_capturing=lambda: False,
        current_stream=_Stream,
        Stream=_Stream,
        stream=nullcontext,
        manual_seed=generator.manual_seed,
        get_rng_state=generator.get_state,
    )
    factories = {name: _on_cpu(getattr(torch, name)) for name in ("ones", "tensor", "zeros")}
    torch_on_cpu = _altered(torch, cuda=cuda, **factories)
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron.") and vars(module).get("torch") is torch:
            vars(module)["torch"] = torch_on_cpu
    random._get_cuda_rng_state = lambda *args, **kwargs: generator.get_state()
    random._set_cuda_rng_state = lambda state, *args, **kwargs: generator.set_state(state)
    logging.getLogger(random.__name__).addFilter(lambda record: "CPU RNG state" not in record.getMessage())
    token_dispatcher.maybe_move_tensor_to_cpu = lambda tensor, as_numpy=False, record_stream=False: (
        tensor.numpy() if as_numpy and torch.is_tensor(tensor) else tensor
    )
    buffers.dist_reduce_scatter_func = _unless_alone(buffers.dist_reduce_scatter_func)
    buffers.dist_all_gather_func = _unless_alone(buffers.dist_all_gather_func)
    torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor  # type: ignore[method-assign]
    torch.Tensor.type = _type_as_megatron_expects  # type: ignore[method-assign,assignment]
