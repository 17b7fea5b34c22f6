"""Imports and calls the functions that a config names as `file.py:function` or `module:function`."""

import importlib.util
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import takewhile
from pathlib import Path
from types import ModuleType
from typing import Any
from zlib import crc32

from megarl.errors import UserError

BEING_IMPORTED: ContextVar[str | None] = ContextVar("being_imported", default=None)


@contextmanager
def blamed_on(name: str, kinds: tuple[type[BaseException], ...] = (Exception, SystemExit)) -> Iterator[None]:
    """Shows an exception from a user's code as their error, with the part of the traceback that is theirs."""
    try:
        yield
    except UserError:
        raise
    except kinds as error:
        report = traceback.TracebackException.from_exception(error)
        own = (f"{Path(__file__).parent}{os.sep}", "<frozen")
        report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(own)]
        raise UserError(f"{name} raised an exception:\n{''.join(report.format()).rstrip()}") from None


@cache
def load_function(name: str) -> Callable[..., Any]:
    source, _, attribute = name.rpartition(":")
    if (here := os.getcwd()) not in sys.path:  # as under `python -m`, so that every way to start agrees
        sys.path.append(here)
    path = Path(source).expanduser().resolve()
    is_file = source.endswith(".py")
    if not (path.is_file() if is_file else _is_installed(source.partition(".")[0])):
        raise UserError(
            f"{name} names no Python file and no installed module. "
            "Write it as file.py:function or module:function."
        )
    earlier = BEING_IMPORTED.set(source)
    try:
        with blamed_on(source):
            module = _import_file(path) if is_file else importlib.import_module(source)
            function = getattr(module, attribute, None)  # which imports too, in a lazy module
    finally:
        BEING_IMPORTED.reset(earlier)
    if not callable(function):
        raise UserError(f"{source} has no function {attribute}.")
    return function


def call(name: str, *arguments: Any) -> Any:
    with blamed_on(name):
        return load_function(name)(*arguments)


def _is_installed(name: str) -> bool:
    return name.isidentifier() and (name in sys.modules or importlib.util.find_spec(name) is not None)


@cache
def _import_file(path: Path) -> ModuleType:
    """Under a name that relative imports and pickle can follow, and that hides no other module."""
    packages = list(takewhile(lambda folder: (folder / "__init__.py").is_file(), path.parents))
    name = ".".join([*(folder.name for folder in reversed(packages)), path.stem])
    if getattr(sys.modules.get(name), "__file__", None) == str(path):  # by a module beside it
        return sys.modules[name]
    sys.path += [str(path.parent), *(str(folder.parent) for folder in packages[-1:])]
    found = None if "." in name or name in sys.modules else importlib.util.find_spec(name)
    if name in sys.modules or (found and found.origin != str(path)):  # such as a math.py
        name += f"_{crc32(bytes(path)):x}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
