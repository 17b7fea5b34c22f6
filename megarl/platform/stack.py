"""Chooses the kernels from the GPU's generation, the dtype and what is installed."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from importlib import import_module
from typing import Any

import torch

from megarl.config.kernels import KernelsConfig
from megarl.errors import UserError
from megarl.platform import attention_kernels
from megarl.platform.attention_kernels import Attend
from megarl.platform.kernels import Rotate, rotate
from megarl.platform.softmax import LocalSoftmax, TorchSoftmax

_AMPERE = 8  # a generation is the major number of the compute capability


@dataclass(frozen=True)
class Stack:
    attend: Attend
    head_kernels: type[LocalSoftmax]
    transformer_engine: bool
    apex: bool  # whether its fusion of the weight gradient's matmul and accumulation is to be used
    description: str
    unchosen: tuple[str, ...]  # the modules of the libraries that are not to be used
    triton: bool  # whether the layers may use Triton's kernels, as the head does
    rotate: Rotate


@dataclass(frozen=True)
class _Library:
    title: str
    modules: Sequence[str]  # the names that its versions go by
    attribute: str
    oldest: int = _AMPERE
    newest: int | None = None
    needs_bf16: bool = False


_FLASH = partial(_Library, attribute="flash_attn_varlen_func", needs_bf16=True)
_LIBRARIES = {
    "flash4": _FLASH("FlashAttention 4", ["flash_attn.cute"], oldest=9, newest=12),  # 8 has no backward pass
    "flash3": _FLASH(
        "FlashAttention 3", ["flash_attn_3.flash_attn_interface", "flash_attn_interface"], oldest=9, newest=9
    ),
    "flash2": _FLASH("FlashAttention 2", ["flash_attn"]),
    "triton": _Library("Triton", ["megarl.platform.softmax_triton"], "TritonSoftmax"),
    "transformer_engine": _Library("Transformer Engine", ["transformer_engine.pytorch"], "LayerNormLinear"),
    "apex": _Library("apex", ["fused_weight_gradient_mlp_cuda"], "wgrad_gemm_accum_fp32"),
}


@cache
def adopt_stack(config: KernelsConfig, device: torch.device, dtype: torch.dtype) -> Stack:
    """Call it before importing Megatron, which uses whatever it can import, and fails on what is broken."""
    stack = choose_stack(config, device, dtype)
    sys.modules.update(dict.fromkeys(stack.unchosen))  # type: ignore[arg-type]
    return stack


def choose_stack(config: KernelsConfig, device: torch.device, dtype: torch.dtype) -> Stack:
    chooser = _Chooser(torch.cuda.get_device_capability(device)[0] if device.type == "cuda" else None, dtype)
    # Only Hopper runs both 3 and 4, and 3 was written for it.
    flash = chooser.pick("attention", config.attention, ["flash3", "flash4", "flash2"])
    head = chooser.pick("head", config.head, ["triton"])
    # Transformer Engine multiplies FP32 in TF32, and whoever trains in FP32 wants the precision.
    layers = chooser.pick("layers", config.layers, ["transformer_engine"] if dtype == torch.bfloat16 else [])
    apex = chooser.pick("apex", {"auto": "auto", True: "apex", False: "torch"}[config.apex], ["apex"])
    attend: Attend
    if flash:
        attention, attend = flash.title, partial(attention_kernels.flash_attention, flash.entry)
    elif chooser.generation is None:
        attention, attend = "torch's attention", attention_kernels.cpu_attention
    elif chooser.generation >= _AMPERE and dtype == torch.bfloat16:
        attention, attend = "torch's FlashAttention", attention_kernels.varlen_attention
    else:
        attention, attend = "torch's memory-efficient attention", attention_kernels.efficient_attention
    parts = [attention, f"{head.title if head else 'torch'}'s head"]
    parts += [f"{layers.title if layers else 'torch'}'s layers", *(["apex's fusions"] if apex else [])]
    parts.append(f"{layers.title if layers else apex.title if apex else 'torch'}'s AdamW")
    description = "; ".join([", ".join(parts), *chooser.faults])
    unchosen = [*([] if layers else ["transformer_engine"]), *([] if apex else ["apex", "amp_C"])]
    for library in (_LIBRARIES[name] for name in ("flash3", "flash4")):
        unchosen += [] if flash and flash.title == library.title else library.modules
    if not flash or flash.title == _LIBRARIES["flash3"].title:
        unchosen.append("flash_attn")  # the package of versions 2 and 4
    softmax = head.entry if head else TorchSoftmax
    turn: Rotate = rotate
    if head:
        from megarl.platform.rope_triton import rotate_with_triton as turn
    triton = bool(head) and device.type == "cuda"  # Megatron's kernels do not run under the interpreter
    return Stack(attend, softmax, bool(layers), bool(apex), description, tuple(unchosen), triton, turn)


@dataclass(frozen=True)
class _Loaded:
    title: str
    entry: Any


class _Unusable(Exception):
    """Its message completes a sentence that begins with the library's title."""


class _Broken(_Unusable):
    """Installed and suited to the hardware, so the user would want to hear that it was passed over."""


class _Chooser:
    def __init__(self, generation: int | None, dtype: torch.dtype) -> None:
        self.generation, self.dtype = generation, dtype  # a CPU has no generation
        self.faults: list[str] = []

    def pick(self, key: str, wanted: str, automatic: Sequence[str]) -> _Loaded | None:
        """The library that was asked for, or the first automatic one that works. None stands for torch."""
        if wanted == "torch" or (wanted == "auto" and self.generation is None):
            return None
        for name in automatic if wanted == "auto" else [wanted]:
            library = _LIBRARIES[name]
            try:
                self._check_fit(name, library)
                return _Loaded(library.title, _load(library))
            except _Unusable as reason:
                if wanted != "auto":
                    raise UserError(
                        f"kernels.{key} asks for {library.title}, which {reason}. Set it to auto, or see "
                        "docs/gpu.md."
                    ) from None
                if isinstance(reason, _Broken):
                    self.faults.append(f"{library.title} {reason}")
        return None

    def _check_fit(self, name: str, library: _Library) -> None:
        if name == "triton" and os.environ.get("TRITON_INTERPRET") == "1":
            return
        if self.generation is None:
            raise _Unusable("needs a GPU")
        if not library.oldest <= self.generation <= (library.newest or self.generation):
            span = f"to {library.newest}.x" if library.newest else "or later"
            raise _Unusable(
                f"needs compute capability {library.oldest}.0 {span}, and this GPU has {self.generation}.x"
            )
        if library.needs_bf16 and self.dtype != torch.bfloat16:
            raise _Unusable("needs model.dtype bfloat16")
        if name == "triton" and not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
            raise _Broken("needs a C compiler to launch its kernels")


def _load(library: _Library) -> Any:
    for name in library.modules:
        try:
            module = import_module(name)
        except Exception as error:  # an extension built for another torch or CUDA fails in many ways
            if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
                continue
            raise _Broken(f"fails to import ({' '.join(str(error).split())})") from None
        if hasattr(module, library.attribute):  # FlashAttention 4 alone leaves an empty `flash_attn`
            return getattr(module, library.attribute)
    raise _Unusable("is not installed")
