"""torchrun's key-value store, through which ranks first reach each other."""

from datetime import timedelta

import torch.distributed as dist

from megarl.runtime.placement import Placement, attempt_name


def job_store(placement: Placement, timeout: timedelta = timedelta(minutes=30)) -> dist.Store:
    if placement.size == 1:
        return dist.HashStore()
    store, _, _ = next(dist.rendezvous("env://", placement.rank, placement.size, timeout=timeout))
    return dist.PrefixStore(attempt_name(), store)
