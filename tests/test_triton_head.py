"""The Triton head under Triton's interpreter, alone and across ranks, and compiled for an H100.

The interpreter must be chosen before Triton is imported. So this file is also a script, which the tests run
once to get every case's results.
"""

import os
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from megarl.config.kernels import KernelsConfig
from megarl.platform.softmax import TorchSoftmax
from megarl.platform.stack import choose_stack
from tools.gpu.attention import rope_is_torchs
from tools.gpu.common import TOLERANCE, peak_bytes, require_close
from tools.gpu.head import random_problem

RANKS, CHUNK_ROWS, CPU = 3, 2, torch.device("cpu")
small = partial(random_problem, [1, 3, 1, 2, 1], 8)


def rising():
    """Each block of a row has a higher peak than the one before, and all logits are far below zero."""
    problem = small(9000)
    problem.hidden[:, 0], problem.weight[:, 0] = 1, torch.linspace(-120, -110, 9000)
    return problem


def sure():
    """Each target has a probability near 1, so its gradient is a small difference that BF16 would lose."""
    problem = random_problem([1] * 3, 8, 30, uses=("logprobs",), dtype=torch.bfloat16)
    problem.weight.mul_(0.1)[:, :3] = 0
    problem.hidden[:, :3], problem.weight[:3, :3] = torch.eye(3), 10 * torch.eye(3)
    return replace(problem, targets=replace(problem.targets, ids=torch.arange(3)))


CASES = {
    "logprobs": partial(small, 30, uses=("logprobs",)),
    "entropy": partial(small, 30, uses=("entropy",), temperature=2.0),
    "cold": partial(small, 29, padding=1, temperature=0.05),
    "a rank of padding": partial(small, 17, padding=13, temperature=0.7),
    "a block of padding": partial(small, 4000, padding=200),
    "rising": rising,
    "bfloat16": partial(small, 29, padding=1, temperature=0.7, dtype=torch.bfloat16),
    "sure": sure,
}


def run_rank(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    triton = choose_stack(KernelsConfig(head="triton"), CPU, torch.float32).head_kernels
    results = {
        (case, name): make().fused(kernels, CHUNK_ROWS, dist.group.WORLD)
        for case, make in CASES.items()
        for name, kernels in [("triton", triton), ("torch", TorchSoftmax)]
    }
    dist.destroy_process_group()
    if rank == 0:
        results |= {(case, "alone"): make().fused(triton, CHUNK_ROWS) for case, make in CASES.items()}
    elif rank == 1:
        problems = [small(9000, uses=uses) for uses in [("logprobs",), ("logprobs", "entropy")]]
        results["peaks"] = [peak_bytes(p.backward_pass(triton), CPU) for p in problems]
    else:
        results["rope"] = [rope_is_torchs(dtype, CPU) for dtype in TOLERANCE]  # it raises if it is not
        poisoned = small(30)
        poisoned.weight[3, 0] = torch.nan
        results["poisoned"] = poisoned.fused(triton, CHUNK_ROWS)
    torch.save(results, f"{folder}/{rank}.pt")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("interpreted")
    environment = os.environ | {"TRITON_INTERPRET": "1", "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-m", "tests.test_triton_head", folder]
    subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, check=True, timeout=300)
    return [torch.load(folder / f"{rank}.pt") for rank in range(RANKS)]


def assert_right(actual, expected, dtype):
    for name, values in expected.items():
        if name.endswith("grad"):
            require_close(actual, {name: values.double()}, TOLERANCE[dtype])
        else:
            torch.testing.assert_close(actual[name], values.float(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("case", CASES)
def test_the_triton_head_is_the_torch_one_and_a_plain_softmax(ranks, case):
    problem = CASES[case]()
    for expected in (problem.plain(), problem.fused(TorchSoftmax, CHUNK_ROWS)):
        assert_right(ranks[0][case, "alone"], expected, problem.hidden.dtype)
    assert not ranks[0][case, "alone"]["weight_grad"][problem.vocab_size :].any()


@pytest.mark.parametrize("kernels", ["triton", "torch"])
@pytest.mark.parametrize("case", CASES)
def test_ranks_combine_their_parts_of_the_vocabulary(ranks, case, kernels):
    problem, parts = CASES[case](), [rank[case, kernels] for rank in ranks]
    assert all(part[name].equal(parts[0][name]) for part in parts for name in ("logprobs", "entropy"))
    whole = parts[0] | {
        "hidden_grad": sum(part["hidden_grad"].float() for part in parts),
        "weight_grad": torch.cat([part["weight_grad"] for part in parts]),
    }
    assert_right(whole, problem.plain(), problem.hidden.dtype)


def test_the_entropy_takes_no_more_memory(ranks):
    without, with_entropy = ranks[1]["peaks"]
    assert with_entropy <= 1.1 * without


def test_tritons_rope_is_torchs(ranks):
    assert len(ranks[2]["rope"]) == 2


def test_a_nan_logit_is_not_hidden(ranks):
    assert all(values.isnan().all() for values in ranks[2]["poisoned"].values())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_the_kernels_compile_for_an_h100_as_they_are_called(dtype, monkeypatch, tmp_path):
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    from megarl.platform.rope_triton import rotate_with_triton
    from megarl.platform.softmax_triton import TritonSoftmax

    h100 = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    compiled, run = [], JITFunction.run
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(driver, "_active", h100)
    monkeypatch.setattr(
        JITFunction, "run", lambda *args, **kwargs: compiled.append(run(*args, **kwargs | {"warmup": True}))
    )
    rows = torch.arange(2)
    TritonSoftmax(torch.zeros(2, 151936), 1).gradient(torch.ones(2), None, (rows, rows, torch.ones(2)), dtype)
    rotate_with_triton(torch.zeros(2, 16, 128, dtype=dtype), *torch.zeros(2, 2, 1, 64))
    assert [kernel.name for kernel in compiled] == ["row_sums", "write_gradient", "turn_heads"]
    for kernel in compiled:
        assert kernel.asm["cubin"] and ".target sm_90" in kernel.asm["ptx"]
        assert "ld.global.v4" in kernel.asm["ptx"]  # 16 bytes at a time
        assert "atomic" not in kernel.asm["ttir"]  # whose sums would have no fixed order


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run_rank, (sys.argv[1],), RANKS, start_method="fork")
