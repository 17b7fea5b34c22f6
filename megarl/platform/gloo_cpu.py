"""Keeps Gloo's idle threads off the cores that compute.

Each process group has a thread that wakes every 10 ms to poll its sockets. Megatron and vLLM make dozens of
groups, most of them of one rank, and each wake-up holds up all the threads of a matmul.
"""

from functools import cache
from typing import Any

import torch.distributed as dist


@cache
def share_polling_thread() -> None:
    """Between the groups of one rank, which have no socket to poll."""
    gloo: Any = dist.ProcessGroupGloo
    create, device = gloo.__init__, gloo.create_device(interface="lo")

    def create_sharing(group: Any, store: dist.Store, rank: int, size: int, *rest: Any, **named: Any) -> None:
        if size > 1:
            return create(group, store, rank, size, *rest, **named)
        options = gloo._Options()
        options._devices = [device]
        create(group, store, rank, size, options)

    gloo.__init__ = create_sharing
