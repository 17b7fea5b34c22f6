"""Writes rows from memory, such as a `datasets.Dataset`, to a file that other processes can read."""

import hashlib
import json
from collections.abc import Collection, Mapping, Sized
from os import PathLike, fspath
from pathlib import Path
from typing import Any
from uuid import uuid4

from megarl.errors import UserError

type Rows = Collection[Mapping[str, Any]]

_SOURCE_KEYS = {"path", "weight", "config", "split"}


def are_rows(value: Any) -> bool:
    """As opposed to a path, or to a list of paths that may have settings of their own."""
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(first := value[0], Mapping) and not first.keys() <= _SOURCE_KEYS
    return isinstance(value, Sized) and not isinstance(value, str | Mapping)


def file_of(rows: str | PathLike[str] | Rows, folder: Path, name: str) -> str:
    """The path follows from the content, so equal rows make an equal config, and ranks may write at once."""
    if isinstance(rows, str | PathLike):
        return fspath(rows)
    digest, partial = hashlib.sha256(), folder / f"{uuid4().hex}.partial"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            for number, row in enumerate(rows):
                file.write(line := _line(row, f"Row {number} of the {name} data"))
                digest.update(line)
        (path := folder / digest.hexdigest()[:16] / f"{name}.jsonl").parent.mkdir(exist_ok=True)
        if not path.exists():  # a running job may be reading it
            partial.replace(path)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Set run.dir elsewhere.") from None
    finally:
        if partial.exists():
            partial.unlink()
    return str(path)


def _line(row: Any, origin: str) -> bytes:
    if not isinstance(row, Mapping):
        raise UserError(f"{origin} is a {type(row).__name__}. Give a list of dicts, or a datasets.Dataset.")

    def plain(value: Any) -> Any:
        if hasattr(value, "tolist"):
            return value.tolist()
        raise UserError(
            f"{origin} holds a {type(value).__name__}, which JSON cannot. Drop that column, or save the "
            "rows as Parquet and give the file."
        )

    return f"{json.dumps(dict(row), default=plain)}\n".encode()
