"""Makes a config of Python values: dicts, paths, functions and rows in memory."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from numbers import Integral, Real
from os import PathLike, fspath
from typing import Any, Literal

from megarl.api.functions import name_of
from megarl.api.rows import Rows, are_rows, file_of
from megarl.config.reader import read_config
from megarl.config.schema import Config
from megarl.errors import UserError

type Source = str | PathLike[str] | Mapping[str, Any] | None


def resolve_config(
    source: Source,
    overrides: Sequence[str],
    sections: Mapping[str, Any],
    needs: Literal["train", "eval"] = "train",
) -> Config:
    if not all(isinstance(override, str) for override in overrides):
        raise UserError(
            'Give each override as text, such as "run.steps=10", or as a keyword, such as run={"steps": 10}.'
        )
    if not isinstance(source, str | PathLike | Mapping | None):
        raise UserError(f"The config must be a file, a packaged name or a dict, not {source!r:.80}.")
    file = fspath(source) if isinstance(source, str | PathLike) else None
    layers = [source if isinstance(source, Mapping) else {}, sections]

    def read(store: Callable[[Rows, str], str]) -> Config:
        return read_config(file, overrides, needs, [_plain(layer, (), store) for layer in layers])

    # Rows go into the run's folder, where a resume and other nodes find them. The first pass says where.
    folder = read(lambda rows, _: str(id(rows))).run.dir / "data"
    return read(lambda rows, name: file_of(rows, folder, name))


def _plain(value: Any, key: tuple[str, ...], store: Callable[[Rows, str], str]) -> Any:
    """As YAML would have it."""
    if key[:2] in (("data", "train"), ("data", "eval")) and are_rows(value):
        return store(value, "-".join(key[1:]))
    if key[:2] in (("data", "train"), ("data", "eval")) and hasattr(value, "column_names"):
        raise UserError(f"{'.'.join(key)} has the splits {', '.join(value)}. Give one of them.")
    if key == ("rewards",) and value is not None:
        value = list(map(_reward, value if isinstance(value, list | tuple) else [value]))
    match value:
        case None | str() | int() | float():
            return value
        case Integral():  # NumPy's, as a sweep has them
            return int(value)
        case Real():
            return float(value)
        case PathLike():
            return fspath(value)
        case Mapping():
            return {name: _plain(inner, (*key, str(name)), store) for name, inner in value.items()}
        case list() | tuple():
            return [_plain(inner, (*key, str(place)), store) for place, inner in enumerate(value)]
    if key[:1] == ("model",) or not callable(value):  # a model can be called too
        raise UserError(
            f"{'.'.join(key)} cannot be a {type(value).__name__}. A config holds text, numbers, paths, "
            "lists, dicts, functions and rows of data."
        )
    return name_of(value)


def _reward(given: Any) -> Any:
    reward = {"function": given} if callable(given) else given
    if not (isinstance(reward, Mapping) and "function" in reward):
        return reward
    if isinstance(function := reward["function"], partial) and not function.args and not _is_named(function):
        options = function.keywords | reward.get("options", {})
        reward = {**reward, "function": function.func, "options": options}
    return {"type": "python", **reward}


def _is_named(function: Callable[..., Any]) -> bool:
    try:
        return bool(name_of(function))
    except UserError:
        return False
