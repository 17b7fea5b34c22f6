"""This process's place in the job, and the small messages that ranks send each other."""

import os
import pickle
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from megarl.config.parallel import ParallelConfig
from megarl.platform.device import claim_device, tensor_backend
from megarl.runtime.placement import Placement, allow_many_files
from megarl.runtime.pulse import PULSE
from megarl.runtime.store import job_store

# Ranks wait for the slowest generation, grading or save in a control message, and never in NCCL. The watch
# tells slow from dead, so this is only near the most that fits torch's count of milliseconds.
_NO_TIMEOUT = timedelta(days=24)


@dataclass(frozen=True)
class World:
    rank: int
    size: int
    device: torch.device
    control_group: dist.ProcessGroup
    tensor_group: dist.ProcessGroup
    pipeline_group: dist.ProcessGroup
    context_group: dist.ProcessGroup
    expert_group: dist.ProcessGroup
    head_group: dist.ProcessGroup  # tensor by context: the head spreads its vocabulary over both
    replica_of_rank: list[int]  # a replica is the ranks that hold one copy of the policy

    @property
    def replica(self) -> int:
        return self.replica_of_rank[self.rank]

    @property
    def replicas(self) -> int:
        return max(self.replica_of_rank) + 1

    @property
    def speaks_for_replica(self) -> bool:
        """The ranks of the last stage all know the same results, so the first of them reports."""
        return self.head_group.rank() == 0 and self.pipeline_group.rank() == self.pipeline_group.size() - 1

    def leave(self) -> None:
        dist.destroy_process_group()

    @PULSE.waiting()
    def barrier(self) -> None:
        dist.barrier(self.control_group)

    def gather[T](self, message: T) -> list[T]:
        """Every rank's message, on every rank."""
        return _gather(message, self.control_group)

    @PULSE.waiting()
    def gather_on_first[T](self, message: T) -> list[T]:
        """Every rank's message on rank 0, and nothing on the others."""
        messages: list[Any] = [None] * self.size if self.rank == 0 else []
        dist.gather_object(message, messages or None, dst=0, group=self.control_group)
        return messages

    @PULSE.waiting()
    def broadcast[T](self, message: T) -> T:
        """Rank 0's message, on every rank."""
        box = [message]
        dist.broadcast_object_list(box, src=0, group=self.control_group)
        return box[0]

    @PULSE.waiting()
    def exchange[T](self, messages: Sequence[T]) -> list[T]:
        """Sends message i to rank i, and returns what every rank sent to this one."""
        distinct = {id(message): message for message in messages}
        pickled = {key: pickle.dumps(message) for key, message in distinct.items()}
        outgoing = [pickled[id(message)] for message in messages]
        sizes_out = torch.tensor([len(message) for message in outgoing])
        sizes_in = torch.empty_like(sizes_out)
        dist.all_to_all_single(sizes_in, sizes_out, group=self.control_group)
        data_out = torch.frombuffer(bytearray().join(outgoing), dtype=torch.uint8)
        data_in = data_out.new_empty(int(sizes_in.sum()))
        dist.all_to_all_single(data_in, data_out, sizes_in.tolist(), sizes_out.tolist(), self.control_group)
        return [pickle.loads(part.numpy().data) for part in data_in.split(sizes_in.tolist())]


def join_world(config: ParallelConfig, placement: Placement, timeout_seconds: float = 1800) -> World:
    """A collective. Calling it again rearranges the same processes into another layout."""
    device = claim_device(placement.local_rank)
    from megatron.core import parallel_state, tensor_parallel

    if not dist.is_initialized():
        _connect(placement, device)
    control_group = new_control_group()
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        config.tensor,
        config.pipeline,
        config.interleave if config.interleave > 1 else None,
        context_parallel_size=config.context,
        expert_model_parallel_size=config.expert,
        expert_tensor_parallel_size=1,
        distributed_timeout_minutes=timeout_seconds / 60,
        create_gloo_process_groups=False,
    )
    # Nothing is random, but sequence parallelism and recomputation switch between these generators.
    tensor_parallel.model_parallel_cuda_manual_seed(0)
    return World(
        placement.rank,
        placement.size,
        device,
        control_group,
        parallel_state.get_tensor_model_parallel_group(),
        parallel_state.get_pipeline_model_parallel_group(),
        parallel_state.get_context_parallel_group(),
        parallel_state.get_expert_model_parallel_group(),
        parallel_state.get_tensor_and_context_parallel_group(),
        _gather(parallel_state.get_data_parallel_rank(), control_group),
    )


@PULSE.waiting()
def new_control_group() -> dist.ProcessGroup:
    """A collective that returns when all ranks have come."""
    group = dist.new_group(backend="gloo", timeout=_NO_TIMEOUT)
    assert isinstance(group, dist.ProcessGroup)  # every rank is a member
    dist.barrier(group)
    return group


@PULSE.waiting()
def _connect(placement: Placement, device: torch.device) -> None:
    allow_many_files()
    if placement.local_size == placement.size:
        # On one machine, nothing needs to listen on the network or to look up this host's address.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
    os.environ.update(RANK=str(placement.rank), LOCAL_RANK=str(placement.local_rank))  # vLLM reads these
    dist.init_process_group(
        tensor_backend(device),
        rank=placement.rank,
        world_size=placement.size,
        store=job_store(placement, _NO_TIMEOUT),
        timeout=_NO_TIMEOUT,
    )


@PULSE.waiting()
def _gather[T](message: T, group: dist.ProcessGroup) -> list[T]:
    messages: list[Any] = [None] * group.size()
    dist.all_gather_object(messages, message, group)
    return messages
