"""How the trainer is spread over ranks, and what it moves aside while the engine generates."""

from collections.abc import Mapping
from typing import Literal, Self

from pydantic import PositiveInt, model_validator

from megarl.config.section import Section


class ParallelConfig(Section):
    tensor: PositiveInt = 1
    pipeline: PositiveInt = 1
    context: PositiveInt = 1
    expert: PositiveInt = 1
    data: PositiveInt | None = None
    interleave: PositiveInt = 1
    layers_per_stage: list[PositiveInt] | None = None
    recompute: bool = False
    micro_batch_tokens: PositiveInt = 8192

    @property
    def ranks_per_replica(self) -> int:
        return self.tensor * self.pipeline * self.context

    @property
    def stages(self) -> int:
        return self.pipeline * self.interleave

    def stage_layers(self, layers: int) -> list[int]:
        """By default as even as can be. The last stage also runs the head, so it gets no extra layer."""
        fewest, extra = divmod(layers, self.stages)
        return self.layers_per_stage or [fewest + (stage < extra) for stage in range(self.stages)]

    @model_validator(mode="after")
    def _stages_add_up(self) -> Self:
        if self.interleave > 1 and self.pipeline == 1:
            raise ValueError("interleave needs a pipeline of 2 or more")
        if self.layers_per_stage is not None and len(self.layers_per_stage) != self.stages:
            raise ValueError(f"layers_per_stage needs {self.stages} numbers, which is pipeline x interleave")
        return self


class OffloadConfig(Section):
    """In the order in which `auto` gives them up."""

    gradients: bool | Literal["auto"] = "auto"
    optimizer: bool | Literal["auto"] = "auto"
    reference: bool | Literal["auto"] = "auto"
    parameters: bool | Literal["auto"] = "auto"

    def staying(self, sizes: Mapping[str, float], room: float) -> dict[str, float]:
        """All but what must leave, and as few of the `auto` parts as bring the rest within `room`."""
        staying = {name: sizes[name] for name, choice in self if choice is not True}
        for name, choice in self:
            if choice == "auto" and sum(staying.values()) > room:
                del staying[name]
        return staying
