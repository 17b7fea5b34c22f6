"""How a rank of `train` or `eval` begins. The imports take seconds, so they wait for the spinner."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from megarl.config.schema import Config
from megarl.runtime.placement import Placement
from megarl.tracking.terminal import Terminal

if TYPE_CHECKING:
    from megarl.runtime.watch import Watch

_OBJECTS_BETWEEN_COLLECTIONS = 500_000


@contextmanager
def starting(terminal: Terminal) -> Iterator[None]:
    """Millions of objects are made here to last. A full collection would spend a second on them."""
    with terminal.working_on("starting"):
        usual = gc.get_threshold()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        try:
            yield
        finally:
            gc.set_threshold(*usual)
        gc.collect()
        gc.freeze()


@contextmanager
def watch_rank(config: Config, placement: Placement, terminal: Terminal) -> Iterator[Watch]:
    from megarl.platform.device import explaining_out_of_memory
    from megarl.runtime.watch import Watch

    watch = Watch(config.run, placement, terminal.complain)
    with watch.reporting(), explaining_out_of_memory():
        yield watch


def prepare_device(config: Config, placement: Placement) -> None:
    """Call it before Megatron is imported."""
    import torch

    from megarl.platform.device import claim_device
    from megarl.platform.stack import adopt_stack

    adopt_stack(config.kernels, claim_device(placement.local_rank), getattr(torch, config.model.dtype))
