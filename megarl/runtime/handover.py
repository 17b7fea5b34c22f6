"""Passes a device's memory between the trainer and the engine. The order of that is kept here alone."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Protocol

import torch
from torch import Tensor

from megarl.config.parallel import OffloadConfig
from megarl.rollout.engine import Engine
from megarl.runtime.pulse import PULSE, Phase
from megarl.weights.reshard import NamedTensors

_PAGE_BYTES = 64 << 20  # torch rounds each pinned allocation up to a power of two, so this wastes none


class Resident(Protocol):
    """The trainer, as a holder of memory."""

    def memory(self) -> Mapping[str, Iterable[Tensor]]:
        """Its tensors, under the keys of the offload config."""

    def weights(self, bucket_mb: float) -> NamedTensors: ...


class _Shelf:
    """Empties the storage under some tensors and fills it again, so that every view of it stays valid."""

    def __init__(self, keeps_content: bool) -> None:
        self._keeps_content = keeps_content
        self._emptied: list[tuple[torch.UntypedStorage, int]] = []
        self._pages: list[Tensor] = []  # kept between steps, since pinning memory is slow

    def put_away(self, storages: list[torch.UntypedStorage]) -> None:
        self._emptied = [(storage, storage.nbytes()) for storage in storages]
        for piece, copy in self._pieces():
            copy.copy_(piece)
        for storage in storages:
            storage.resize_(0)

    def bring_back(self) -> None:
        for storage, size in self._emptied:
            storage.resize_(size)
        for piece, copy in self._pieces():
            piece.copy_(copy, non_blocking=True)
        self._emptied = []

    def _pieces(self) -> Iterator[tuple[Tensor, Tensor]]:
        """The storages' bytes, beside their places on the host."""
        offset = 0
        for storage, _ in self._emptied if self._keeps_content else []:
            rest = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
            while len(rest):
                page, start = divmod(offset, _PAGE_BYTES)
                if page == len(self._pages):
                    self._pages.append(torch.empty(_PAGE_BYTES, dtype=torch.uint8, pin_memory=rest.is_cuda))
                size = min(len(rest), _PAGE_BYTES - start)
                yield rest[:size], self._pages[page][start : start + size]
                rest, offset = rest[size:], offset + size


class HandOver:
    """Both turns are collectives, and do nothing if that side already has the memory."""

    def __init__(
        self,
        config: OffloadConfig,
        engine: Engine,
        trainer: Resident,
        version: Callable[[], int],
        bucket_mb: float,
        room: float,
    ) -> None:
        """The engine starts asleep. `room` is the bytes that the trainer may keep beside it."""
        self._config, self._engine, self._trainer = config, engine, trainer
        self._version, self._bucket_mb, self._room = version, bucket_mb, room
        # Gradients are zeroed before their next use, so they need no copy.
        self._shelves = {name: _Shelf(keeps_content=name != "gradients") for name, _ in config}
        self._engine_has_it = False

    def to_engine(self) -> None:
        if self._engine_has_it:
            return
        PULSE.enter(Phase.SYNC)
        leaving = self._what_leaves()
        parameters = leaving.pop("parameters", None)
        for name, storages in leaving.items():
            self._shelves[name].put_away(storages)
        self._engine.load_weights(self._trainer.weights(self._bucket_mb), self._version())
        if parameters:
            self._shelves["parameters"].put_away(parameters)
        self._engine.wake()
        self._engine_has_it = True

    def to_trainer(self) -> None:
        if self._engine_has_it:
            self._engine.sleep()
            for shelf in self._shelves.values():
                shelf.bring_back()
            self._engine_has_it = False

    def _what_leaves(self) -> dict[str, list[torch.UntypedStorage]]:
        memory, storages = self._trainer.memory(), {}
        seen: set[int] = set()
        for name in reversed(self._shelves):  # parameters first: in FP32 the optimizer holds views of them
            own = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in memory[name]}
            storages[name] = [storage for address, storage in own.items() if address not in seen]
            seen.update(own)
        sizes = {name: sum(storage.nbytes() for storage in some) for name, some in storages.items()}
        staying = self._config.staying(sizes, self._room)
        return {name: storages[name] for name in self._shelves if name not in staying}
