import torch
import torch.distributed as dist

from megarl.platform.gloo_cpu import share_polling_thread


def test_groups_of_one_rank_share_a_device_and_still_work():
    share_polling_thread()
    first, second = (dist.ProcessGroupGloo(dist.HashStore(), 0, 1) for _ in range(2))
    assert first.options._devices[0] is second.options._devices[0]
    del first
    gathered = torch.zeros(3)
    second.allgather([[gathered]], [torch.arange(3.0)]).wait()
    assert gathered.tolist() == [0, 1, 2]
