"""Chooses between GPU and CPU, and prepares the process for either."""

import ctypes
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from megarl.errors import UserError
from megarl.platform.gloo_cpu import share_polling_thread
from megarl.platform.kernels import cpu_lacks_bf16, widen_bf16_products_on_cpu

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # from glibc's malloc.h
GPU_RESERVE = 0.15  # for what neither side counts: CUDA's context, NCCL's buffers and fragmentation


def claim_device(local_rank: int) -> torch.device:
    """This rank's GPU where there are any, else the CPU."""
    if gpus := gpu_count():
        if not torch.cuda.is_available():
            raise UserError(
                "This machine has GPUs, but torch cannot use them. It needs a driver for CUDA "
                f"{torch.version.cuda}. To train on the CPU instead, set CUDA_VISIBLE_DEVICES to nothing."
            )
        if local_rank >= gpus:
            raise UserError(f"This node runs more processes than its {gpus} GPUs. Lower --nproc-per-node.")
        torch.cuda.set_device(local_rank)
        return torch.device("cuda", local_rank)
    from megarl.platform import megatron_cpu

    megatron_cpu.install()
    share_polling_thread()
    # Megatron and vLLM compile small functions for GPUs. On a CPU that needs a compiler, and gains nothing.
    torch.compiler.set_stance("force_eager")
    if cpu_lacks_bf16():
        widen_bf16_products_on_cpu()
    # Keep freed memory for the next tensor, as the GPU's allocator does. Page faults cost more than the sums.
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)
    return torch.device("cpu")


@contextmanager
def explaining_out_of_memory() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            f"{str(error).splitlines()[0]}\nLower parallel.micro_batch_tokens, or spread the model with "
            "parallel.tensor and parallel.pipeline."
        ) from None


def memory_beside_engine(device: torch.device, engine_fraction: float) -> float:
    """The bytes that the trainer can keep while the engine generates."""
    if device.type == "cpu":
        return math.inf
    return (1 - engine_fraction - GPU_RESERVE) * torch.cuda.get_device_properties(device).total_memory


def tokens_that_saturate(device: torch.device) -> float:
    return 2048 if device.type == "cpu" else math.inf


def tensor_backend(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def gpu_count() -> int:
    return torch.cuda.device_count()


def core_count() -> int:
    return len(os.sched_getaffinity(0))


def wait_for_device() -> None:
    """GPU work is asynchronous, so a phase is over only when this returns."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
