"""Checks what a user's reward function returns and logs, and makes scores of it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from statistics import fmean
from typing import Any

from megarl.errors import UserError
from megarl.rewards.reward import Extra, Score


class Log:
    """Takes the place of TRL's trainer for one call."""

    def __init__(self, completions: int) -> None:
        self._metrics: defaultdict[str, list[float]] = defaultdict(list)
        self.extras: list[dict[str, Extra]] = [{} for _ in range(completions)]

    def log_metric(self, name: str, value: float) -> None:
        self._metrics[name].append(float(value))
        self.log_extra(name, [fmean(self._metrics[name])] * len(self.extras))

    def log_extra(self, column: str, values: Iterable[Any]) -> None:
        """Later calls for a column go on where the last one ended."""
        lacking = [extras for extras in self.extras if column not in extras] or self.extras
        for extras, value in zip(lacking, values, strict=False):
            extras[column] = _extra(value)


def listed(result: Any, completions: int) -> list[Any]:
    result = _plain(result)
    if isinstance(result, Iterable) and not isinstance(result, str | Mapping):
        result = list(result)
    if not isinstance(result, list) or len(result) != completions:
        raise UserError(
            f"it must return a list of {completions} numbers, one per completion, not {result!r:.200}"
        )
    return result


def score(result: Any, tokens: int, extras: dict[str, Extra], nan_is_none: bool) -> Score:
    if isinstance(result, Mapping):
        if "score" not in result:
            raise UserError(f"it returned a dict without `score`: {result!r:.200}")
        extras = extras | {str(key): _extra(value) for key, value in result.items() if key != "score"}
        result = result["score"]
    value = _plain(result)
    if not isinstance(value, list | tuple):
        is_none = value is None or (nan_is_none and isinstance(value, float) and math.isnan(value))
        return Score(None if is_none else _number(value), extras=extras)
    if len(value) != tokens:
        raise UserError(f"it returned {len(value)} values for a completion of {tokens} tokens.")
    per_token = list(map(_number, value))
    return Score(math.fsum(per_token), per_token=per_token, extras=extras)


def _plain(value: Any) -> Any:
    """Arrays and tensors become lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def _number(value: Any) -> float:
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(value):
            return float(value)
    raise UserError(f"it returned {value!r:.200}, where a finite number is needed.")


def _extra(value: Any) -> Extra:
    """Whatever it is, it must reach the trainer's process and fit in JSON."""
    value = _plain(value)
    if isinstance(value, int | float):
        with suppress(UserError):
            return _number(value)
        return None
    return None if value is None else str(value)
