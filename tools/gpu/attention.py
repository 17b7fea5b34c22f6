"""Each attention kernel against plain attention, in its output and its gradients."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from megarl.batching.packing import Segments
from megarl.platform.attention_kernels import Attend
from megarl.platform.kernels import rotate
from tools.gpu.common import (
    TOLERANCE,
    Checks,
    Skipped,
    median_ms,
    name_of,
    peak_bytes,
    require,
    require_close,
    stack_with,
)

type Branches = Sequence[tuple[int, int]]  # the queries and the keys of each

# Whole sequences and suffixes, on both sides of the kernels' tile sizes.
BRANCHES = [(300, 300), (129, 385), (1, 257), (64, 65), (1, 1), (7, 200)]
LONG_BRANCH = (16384, 32768)


def checks(device: torch.device) -> Checks:
    kernels = [("torch", torch.float32)]
    kernels += [(name, torch.bfloat16) for name in ("torch", "flash2", "flash3", "flash4")]
    return {f"RoPE in {name_of(dtype)}": partial(rope_is_torchs, dtype, device) for dtype in TOLERANCE} | {
        f"{name} in {name_of(dtype)}{suffix}": partial(check, name, dtype, device)
        for name, dtype in kernels
        for suffix, check in [("", _is_right), (", long", _needs_no_square)]
    }


def random_inputs(
    branches: Branches, dtype: torch.dtype, device: torch.device, heads: tuple[int, int] = (8, 2)
) -> tuple[list[Tensor], Segments]:
    """Queries, keys, values and the output's gradient."""
    torch.manual_seed(0)
    lengths = [list(side) for side in zip(*branches, strict=True)]
    offsets = [torch.tensor([0, *accumulate(side)], dtype=torch.int32, device=device) for side in lengths]
    queries, keys = map(sum, lengths)
    shapes = [(queries, heads[0]), (keys, heads[1]), (keys, heads[1]), (queries, heads[0])]
    tensors = [torch.randn(*shape, 128, dtype=dtype, device=device) for shape in shapes]
    return tensors, Segments(lengths[0], lengths[1], torch.arange(keys, device=device), *offsets)


def plain_attention(query: Tensor, key: Tensor, value: Tensor, segments: Segments) -> Tensor:
    group, outs = query.shape[1] // key.shape[1], []
    keys, values = (t.repeat_interleave(group, dim=1).split(segments.key_lengths) for t in (key, value))
    for q, k, v in zip(query.split(segments.query_lengths), keys, values, strict=True):
        scores = torch.einsum("qhw,khw->hqk", q, k) / q.shape[-1] ** 0.5
        future = torch.ones_like(scores, dtype=torch.bool).triu(len(k) - len(q) + 1)
        outs.append(torch.einsum("hqk,khw->qhw", scores.masked_fill(future, -torch.inf).softmax(-1), v))
    return torch.cat(outs)


def there_and_back(attend: Attend, tensors: Sequence[Tensor], segments: Segments) -> dict[str, Tensor]:
    query, key, value = leaves = [tensor.detach().requires_grad_() for tensor in tensors[:3]]
    out = attend(query, key, value, segments)
    grads = torch.autograd.grad(out, leaves, tensors[3])
    return dict(zip(["output", "dq", "dk", "dv"], [out.detach(), *grads], strict=True))


def _is_right(name: str, dtype: torch.dtype, device: torch.device) -> str:
    attend = stack_with(device, dtype, attention=name).attend
    tensors, segments = random_inputs(BRANCHES, dtype, device)
    expected = there_and_back(plain_attention, [tensor.double() for tensor in tensors], segments)
    return require_close(there_and_back(attend, tensors, segments), expected, TOLERANCE[dtype])


def rope_is_torchs(dtype: torch.dtype, device: torch.device) -> str:
    """On sizes that are no powers of two: a view of a wider row, as keys are, and a transposed gradient."""
    torch.manual_seed(0)
    angles, wide = torch.randn(5, 1, 12, device=device), torch.randn(5, 3, 72, device=device).to(dtype)
    views = {"keys": wide[..., 24:48], "gradient": wide[..., :24].mT.contiguous().mT}
    turns, fused = (angles.cos(), angles.sin()), stack_with(device, dtype, head="triton").rotate
    expected = {name: rotate(heads.float(), *turns).double() for name, heads in views.items()}
    actual = {name: fused(heads, *turns) for name, heads in views.items()}
    return require_close(actual, expected, TOLERANCE[dtype])


def _needs_no_square(name: str, dtype: torch.dtype, device: torch.device) -> str:
    attend = stack_with(device, dtype, attention=name).attend
    if device.type != "cuda":
        raise Skipped("it needs a GPU")
    # So few heads that a mask of one byte for each query and key would outweigh all else.
    work = partial(there_and_back, attend, *random_inputs([LONG_BRANCH], dtype, device, heads=(2, 1)))
    time, peak, mask = median_ms(work, device), peak_bytes(work, device), LONG_BRANCH[0] * LONG_BRANCH[1]
    return require(peak < mask, f"{time:.1f} ms, {peak / 1e6:.0f} MB (a mask alone is {mask / 1e6:.0f} MB)")
