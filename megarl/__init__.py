"""Reinforcement learning for language models on HPC clusters. docs/python-api.md describes these names."""

from typing import TYPE_CHECKING, Any

from megarl.errors import UserError

if TYPE_CHECKING:
    from megarl.api.commands import Run, check, convert, evaluate, grade, report, submit, train

__all__ = ["Run", "UserError", "check", "convert", "evaluate", "grade", "report", "submit", "train"]


def __getattr__(name: str) -> Any:
    """Every process of megarl imports this file, and few of them need the API."""
    if name not in __all__:
        raise AttributeError(f"module 'megarl' has no attribute {name!r}")
    from megarl.api import commands

    return getattr(commands, name)


def __dir__() -> list[str]:
    return __all__
