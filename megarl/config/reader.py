"""Reads a YAML file and dotted overrides into a Config."""

from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any, Literal

import yaml
from pydantic import ValidationError

from megarl.config import packaged
from megarl.config.explain import explain, explain_missing
from megarl.config.options import Unquoted
from megarl.config.schema import Config
from megarl.config.section import Section
from megarl.errors import UserError

_UNQUOTED = "!unquoted"


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to convert. YAML would make `1e-6` text and `010` eight."""

    def resolve(self, kind: Any, value: Any, implicit: Any) -> str:
        tag: str = super().resolve(kind, value, implicit)
        if kind is yaml.ScalarNode and not tag.endswith((":null", ":merge")):
            return _UNQUOTED if implicit[0] else self.DEFAULT_SCALAR_TAG
        return tag

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(problem=f"{key.value} is set twice", problem_mark=key.start_mark)
            seen.add(str(key.value))
        return node


_TextLoader.add_constructor(_UNQUOTED, lambda loader, node: Unquoted(node.value))


def read_config(
    source: str | None,
    overrides: Sequence[str] = (),
    needs: Literal["train", "eval"] = "train",
    layers: Sequence[dict[str, Any]] = (),
) -> Config:
    """`source` is a file, or the name of a packaged config. Each override is `dotted.key=value`.

    `needs` is the data that the command cannot do without. `layers` come between the file and the overrides.
    """
    tree = reduce(_merged, layers, {} if source is None else _read_file(source))
    # A section whose keys are all commented out reads as null.
    tree = {key: value for key, value in tree.items() if value is not None or key not in Config.model_fields}
    for override in overrides:
        _apply(tree, override)
    for required in ("model", "data"):
        tree.setdefault(required, {})
    if source and isinstance(run := tree.setdefault("run", {}), dict):
        run.setdefault("dir", f"runs/{_locate(source).stem}")
    config = _validate(Config, tree)
    if not getattr(config.data, needs):
        raise UserError(explain_missing(f"data.{needs}"))
    return config


def read_overrides[S: Section](schema: type[S], overrides: Sequence[str]) -> S:
    """For a command that takes overrides of the defaults, and no file."""
    tree: dict[str, Any] = {}
    for override in overrides:
        _apply(tree, override)
    return _validate(schema, tree)


def _validate[S: Section](schema: type[S], tree: dict[str, Any]) -> S:
    try:
        return schema.model_validate(tree)
    except ValidationError as error:
        raise UserError(explain(error, schema)) from None


def _read_file(source: str) -> dict[str, Any]:
    try:
        with _locate(source).open("rb") as file:
            tree = yaml.load(file, _TextLoader) or {}
    except (OSError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the config {source}: {error}") from None
    if not isinstance(tree, dict):
        raise UserError(f"{source} must hold sections such as `model:` and `data:`.")
    return tree


def _merged(below: Any, above: Any) -> Any:
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    return below | {key: _merged(below.get(key), value) for key, value in above.items()}


def _locate(source: str) -> Path:
    if (path := Path(source)).is_file():
        return path
    if source in packaged.config_names():
        return packaged.FOLDER / f"{source}.yaml"
    raise UserError(
        f"There is no config file {source}. Give the path of a YAML file, "
        f"or the name of a packaged config: {', '.join(packaged.config_names())}."
    )


def _apply(tree: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    if not (key and equals):
        raise UserError(
            f"Cannot read the override {override!r}. Write it as key=value, such as run.steps=10."
        )
    *parents, last = key.split(".")
    try:
        is_yaml = text == "null" or text.startswith(("[", "{"))
        value = yaml.load(text, _TextLoader) if is_yaml else Unquoted(text)
    except yaml.YAMLError as error:
        raise UserError(f"Cannot read the value of {key}: {error}") from None
    node: Any = tree
    try:
        for part in parents:
            if part.isdigit() and not isinstance(node, list):
                raise IndexError
            node = node[int(part)] if isinstance(node, list) else node.setdefault(part, {})
        node[int(last) if isinstance(node, list) else last] = value
    except (AttributeError, IndexError, TypeError, ValueError):
        raise UserError(f"Cannot set {key}: the config file has no such section or list item.") from None
