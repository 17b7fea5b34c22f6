"""Which column holds what."""

import math
from collections.abc import Mapping
from typing import Any

from megarl.data.readers.blocks import plain_name

STATEMENT_COLUMNS = ("question", "problem", "text", "instruction", "description")
_IN_PROMPTS = {"prompt", *STATEMENT_COLUMNS, "question_content", "starter_code", "test_list"}


def is_gap(value: Any) -> bool:
    """pandas has NaN for a gap in a column of any type."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def ground_truth(columns: Mapping[str, Any], keeps_nan: bool = False) -> Any:
    """The row's expected answer as it is stored, or None."""
    reward_model = columns.get("reward_model")
    stored = [reward_model.get("ground_truth")] if isinstance(reward_model, dict) else []
    stored += [columns.get("ground_truth"), columns.get("answer")]
    return next((value for value in stored if (value is not None if keeps_nan else not is_gap(value))), None)


def prompt_columns(mapping: Mapping[str, str]) -> set[str]:
    """The plain names of the columns whose text can end up in a prompt."""
    mapped = [theirs for ours, theirs in mapping.items() if ours in _IN_PROMPTS]
    return _IN_PROMPTS | {
        plain_name(name) for theirs in mapped for name in (theirs, theirs.partition(".")[0])
    }


def with_known_names(columns: dict[str, Any], mapping: Mapping[str, str]) -> dict[str, Any]:
    """Adds each column under its plain name, and under the one that `data.columns` gives it."""
    named = dict(columns)
    for name, value in columns.items():
        if named.get(plain := plain_name(name)) is None:
            named[plain] = value
    mapped = {ours: value for ours, theirs in mapping.items() if not is_gap(value := _find(named, theirs))}
    named = dict.fromkeys(mapping) | named | mapped
    # What was mapped takes the place that is read first, so that no other column wins over it.
    if statements := [mapped[name] for name in STATEMENT_COLUMNS if name in mapped]:
        named["question"] = statements[0]
        if "prompt" not in mapped:
            named.pop("prompt", None)
    if (truth := ground_truth(mapped)) is not None and truth is not ground_truth(named):
        own = named.get("reward_model")
        named["reward_model"] = (own if isinstance(own, dict) else {}) | {"ground_truth": truth}
    return named


def has_column(columns: dict[str, Any], theirs: str) -> bool:
    return _find(columns, theirs) is not None


def is_among(theirs: str, names: list[str]) -> bool:
    return bool({plain_name(theirs), plain_name(theirs).partition(".")[0]} & set(map(plain_name, names)))


def _find(value: Any, dotted: str) -> Any:
    if not isinstance(value, dict):
        return None
    for name in (dotted, plain_name(dotted)):
        if name in value:
            return value[name]
    outer, dot, inner = dotted.partition(".")
    return _find(_find(value, outer), inner) if dot else None
