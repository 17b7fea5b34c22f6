"""How fast a device can be, and how full it is."""

import math
import re
import time
from functools import cache

import psutil
import torch

from megarl.platform.device import wait_for_device

# The makers' dense BF16 rates. The first pattern that matches counts.
_TFLOPS = {
    "A100|A800": 312,
    "H100 PCIe|H800 PCIe": 756,
    "H100 NVL|H200 NVL": 835,
    "H100|H200|GH200|H800": 989,
    "GB200|GB300": 2500,
    "B200|B300": 2250,
    "L40S": 362,
}
_TRIAL_SIZE, _TRIAL_SECONDS = {"cpu": 512, "cuda": 4096}, 0.05


@cache
def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Per second. Where no rate is listed, that of this process's fastest product of matrices."""
    if device.type == "cuda" and dtype == torch.bfloat16:
        for pattern, tflops in _TFLOPS.items():
            if re.search(rf"\b({pattern})\b", torch.cuda.get_device_name(device)):
                return tflops * 1e12
    # A CPU without BF16 instructions multiplies in FP32.
    return max(_measured_flops(device, each) for each in {dtype, torch.float32})


def memory_in_use(device: torch.device) -> int:
    """In bytes. The allocators keep what is freed, so at the end of a phase this is the phase's peak.

    torch's own count would include the memory that a sleeping vLLM has given back.
    """
    if device.type == "cpu":
        return psutil.Process().memory_info().rss
    free, total = torch.cuda.mem_get_info(device)
    return total - free


def _measured_flops(device: torch.device, dtype: torch.dtype) -> float:
    size, fastest = _TRIAL_SIZE[device.type], math.inf
    matrix = torch.ones(size, size, device=device, dtype=dtype)
    torch.mm(matrix, matrix)  # the first loads a kernel
    deadline = time.perf_counter() + _TRIAL_SECONDS
    while (start := time.perf_counter()) < deadline or math.isinf(fastest):
        torch.mm(matrix, matrix)
        wait_for_device()
        fastest = min(fastest, time.perf_counter() - start)
    return 2 * size**3 / fastest
