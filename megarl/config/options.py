"""Keyword arguments for code outside megarl, which have no schema to say what their values are."""

import json
from contextlib import suppress
from typing import Annotated, Any

from pydantic import AfterValidator


class Unquoted(str):
    """A scalar as it stood in YAML or in an override, which may be meant as a number or a truth value."""


def typed(value: Any, readable: type[str] = Unquoted) -> Any:
    """Reads each `readable` text in `value` that spells a number or a truth value."""
    if isinstance(value, list):
        return [typed(inner, readable) for inner in value]
    if isinstance(value, dict):
        return {str(key): typed(inner, readable) for key, inner in value.items()}
    if not isinstance(value, readable):
        return value
    with suppress(ValueError):
        if isinstance(parsed := json.loads(value.lower()), int | float):
            return parsed
    return str(value)


type Options = Annotated[dict[str, Any], AfterValidator(typed)]
