"""Finds the `file.py:name` under which another process can import a function."""

import ast
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from megarl.api.child import GUARD
from megarl.errors import UserError


def name_of(function: Callable[..., Any]) -> str:
    shown = getattr(function, "__name__", type(function).__name__)
    # A partial or an object is named where it was made, which is not where its code is.
    for module in (inspect.getmodule(function), sys.modules["__main__"], *sys.modules.copy().values()):
        contents = getattr(module, "__dict__", {}) if isinstance(module, ModuleType) else {}
        names = [name for name, value in contents.items() if value is function]
        if not (module and names and Path(file := contents.get("__file__") or "").suffix == ".py"):
            continue
        if module is sys.modules["__main__"]:
            names = _importable_from_script(Path(file), names)
        if names:
            is_installed = {"site-packages", "dist-packages"} & set(Path(file).parts)
            source = (
                module.__name__ if is_installed and module.__name__ != "__main__" else Path(file).absolute()
            )
            return f"{source}:{shown if shown in names else names[0]}"
    raise UserError(
        f"Other processes must import the function {shown}, so it needs a name at the top level of a .py "
        f"file, outside `{GUARD}`. Move it there, and in a notebook import it from that file. "
        'If a factory made it, give {"function": factory, "options": {...}}.'
    )


def _importable_from_script(path: Path, names: list[str]) -> list[str]:
    """Importing a script runs all of it that is not under the guard."""
    guards = [
        statement
        for statement in ast.parse(path.read_bytes()).body
        if isinstance(statement, ast.If) and "__name__" in ast.unparse(statement.test)
    ]
    frames = [each for each in inspect.stack(0) if each.frame.f_locals is vars(sys.modules["__main__"])]
    if frames and not any(guard.lineno <= frames[-1].lineno <= (guard.end_lineno or 0) for guard in guards):
        raise UserError(
            f"Other processes must import {path} for its function {names[0]}, which would run line "
            f"{frames[-1].lineno} again. Put that line, and any slow work before it, under `{GUARD}`."
        )
    inside = [node for guard in guards for node in ast.walk(guard)]
    assigned = {node.id for node in inside if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    defined = {getattr(node, "asname", None) or getattr(node, "name", None) for node in inside}
    return [name for name in names if name not in assigned | defined]
