"""Where metrics go besides the run folder. docs/metrics.md describes the keys."""

from contextlib import suppress
from typing import Any, Self

from pydantic import PositiveFloat, TypeAdapter, ValidationError, field_validator, model_validator

from megarl.config.section import Section, Text

TRACKERS = {"mlflow": "MLflow", "tensorboard": "TensorBoard", "wandb": "Weights & Biases"}


class MlflowConfig(Section):
    uri: Text | None = None
    experiment: Text | None = None

    @model_validator(mode="after")
    def _holds_no_secret(self) -> Self:
        """Checked here, since a message about the one key would repeat the secret."""
        if set(self.uri or "") & set("@?"):
            raise ValueError(
                "uri is saved, so it cannot hold a password or a query. Put it in MLFLOW_TRACKING_URI, or "
                "set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD"
            )
        return self


class WandbConfig(Section):
    project: Text | None = None
    entity: Text | None = None
    offline: bool = False


class TrackingConfig(Section):
    mlflow: MlflowConfig | None = None
    tensorboard: bool = False
    wandb: WandbConfig | None = None
    exit_seconds: PositiveFloat = 30.0
    peak_tflops: PositiveFloat | None = None

    @field_validator("mlflow", "wandb", mode="before")
    @classmethod
    def _true_takes_the_defaults(cls, value: Any) -> Any:
        with suppress(ValidationError):
            return {} if TypeAdapter(bool).validate_python(value) else None
        return value

    @property
    def trackers(self) -> list[str]:
        return [name for name in TRACKERS if getattr(self, name)]
