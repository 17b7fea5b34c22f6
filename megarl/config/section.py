"""The base of every part of the config."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

type Text = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    """Immutable, and closed to keys that it does not declare."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
