"""The kinds of reward."""

from typing import Annotated, Literal

from pydantic import AfterValidator, Field, PositiveFloat, PositiveInt

from megarl.config.code_reward import CodeRewardConfig
from megarl.config.options import Options
from megarl.config.section import Section, Text

type Signature = Literal["trl", "verl", "verl_batch"]


class WorkerRewardConfig(Section):
    """A reward that runs in processes of its own."""

    weight: float = 1.0
    timeout: PositiveFloat = 300.0
    workers: PositiveInt = 1


def _with_verls_default_name(function: str) -> str:
    return f"{function}:compute_score" if function.endswith(".py") else function


class PythonRewardConfig(WorkerRewardConfig):
    type: Literal["python"] = "python"
    function: Annotated[Text, AfterValidator(_with_verls_default_name)]
    options: Options = Field(default_factory=dict)
    signature: Signature | None = None
    max_concurrent: PositiveInt = 64

    @property
    def name(self) -> str:
        return self.function.rpartition(":")[2]


class MathRewardConfig(WorkerRewardConfig):
    type: Literal["math"] = "math"
    timeout: PositiveFloat = 10.0

    @property
    def name(self) -> str:
        return self.type


class FormatRewardConfig(Section):
    type: Literal["format"] = "format"
    weight: float = 1.0
    tags: Literal["think_answer", "think", "answer"] = "think_answer"

    @property
    def name(self) -> str:
        return self.type


type RewardConfig = Annotated[
    CodeRewardConfig | MathRewardConfig | FormatRewardConfig | PythonRewardConfig, Field(discriminator="type")
]
