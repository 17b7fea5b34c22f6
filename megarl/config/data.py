"""Where the tasks come from. docs/data.md describes the keys."""

import glob
import os
import re
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Discriminator, Field, PositiveInt, Tag, model_validator

from megarl.config.options import Options
from megarl.config.packaged import data_path
from megarl.config.section import Section, Text

_FILE_ENDING = re.compile(r"\.(jsonl?|ndjson|parquet|csv|tsv|txt|gz)$", re.IGNORECASE)


class Source(Section):
    """A file, a glob, a folder, or the name of a data set on the Hugging Face hub."""

    path: Text
    weight: Annotated[float, Field(ge=1e-4, le=1e4)] | None = None
    config: Text | None = None
    split: Text | None = None

    def __str__(self) -> str:
        return ":".join(filter(None, (self.path, self.config, self.split)))

    @property
    def is_hub_name(self) -> bool:
        """`owner/name`, unless it looks like a mistyped path."""
        owner, _, name = self.path.rpartition("/")
        return bool(
            re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", self.path)
            and (owner or self.config or self.split)
            and not (_FILE_ENDING.search(name) or os.path.exists(owner or name))
        )

    @property
    def paths(self) -> list[Path]:
        """Empty for a name on the hub, and for a glob that matches nothing."""
        path = data_path(self.path)
        if os.path.exists(path) or not set(self.path) & set("*?["):
            return [] if self.is_hub_name else [path]
        return [
            Path(match) for match in sorted(glob.glob(str(path), recursive=True)) if os.path.isfile(match)
        ]


def _form(value: Any) -> str:
    return "list" if isinstance(value, list) else "keys" if isinstance(value, dict | Source) else "text"


# The tags keep a mistake in one form from being reported for the others too.
_TEXT, _KEYS = Tag("text"), Tag("keys")
type _Item = Annotated[
    Annotated[Text, _TEXT] | Annotated[Source, _KEYS],
    Discriminator(lambda value: "keys" if _form(value) == "keys" else "text"),
]
type _Sources = Annotated[
    Annotated[Text, _TEXT] | Annotated[Source, _KEYS] | Annotated[list[_Item], Tag("list")],
    Discriminator(_form),
]


class DataConfig(Section):
    train: _Sources | None = None  # `read_config` demands the one that a command needs
    eval: _Sources | None = None
    columns: dict[Text, Text] = Field(default_factory=dict)  # from the name that megarl reads to the file's
    system_prompt: Text | None = None
    chat_template_kwargs: Options = Field(default_factory=dict)
    max_prompt_tokens: PositiveInt | None = None
    vet_all: bool = False

    @property
    def train_sources(self) -> list[Source]:
        return _listed(self.train)

    @property
    def eval_sources(self) -> list[Source]:
        return _listed(self.eval)

    @property
    def files(self) -> list[str]:
        """The local files and folders."""
        return [str(path) for source in self.train_sources + self.eval_sources for path in source.paths]

    @property
    def uses_hub(self) -> bool:
        return any(source.is_hub_name for source in self.train_sources + self.eval_sources)

    @model_validator(mode="after")
    def _weighs_training_only(self) -> Self:
        if any(source.weight for source in self.eval_sources):
            raise ValueError("every task in eval is asked once, so leave out `weight` there")
        return self


def _listed(given: str | Source | list[str | Source] | None) -> list[Source]:
    items = given if isinstance(given, list) else [given] if given else []
    return list(dict.fromkeys(Source(path=item) if isinstance(item, str) else item for item in items))
