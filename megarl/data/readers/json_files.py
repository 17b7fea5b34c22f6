"""JSON Lines, and JSON that is a list of rows."""

import json
import re
from collections.abc import Iterable, Iterator
from decimal import Decimal
from itertools import chain
from typing import Any, TextIO

from pydantic_core import from_json

from megarl.data.readers.blocks import Placed
from megarl.errors import UserError

# int() alone refuses over 4,300 digits, which a test's expected result may have.
_DECODER = json.JSONDecoder(parse_int=lambda digits: int(digits if len(digits) < 4300 else Decimal(digits)))
_SPACE = re.compile(r"\s*")
# A list of objects, which may be the only value of an outer object, as in {"data": [...]}.
_LIST_START = re.compile(r'\s*(\{\s*"(?:data|rows|examples)"\s*:\s*)?\[(?=\s*[{\]])')
_ONE_A_LINE = "Each line must hold one JSON object."


def json_rows(file: TextIO, name: str) -> Iterator[tuple[Placed, int]]:
    """The name does not tell: files named .json hold JSON Lines as often as a list."""
    head = file.read(4096) + file.readline() + file.readline()
    start = _LIST_START.match(head)
    if not start or (start[1] and re.search(r"\}[ \t]*\n\s*\{", head)):
        return _lines(chain(head.removesuffix("\n").split("\n"), file), name)
    return _list_items(head + file.read(), start.end(), "]}" if start[1] else "]", name)


def _lines(lines: Iterable[str], name: str) -> Iterator[tuple[Placed, int]]:
    """Blank lines are not rows."""
    for number, line in enumerate(lines, start=1):
        # Joining files leaves their byte-order marks at the start of lines.
        if (line := line.removeprefix("\ufeff")) and not line.isspace():
            place = f"line {number}"
            try:
                columns = _parse(line)
            except json.JSONDecodeError as error:
                raise UserError(
                    f"{name}, {place}, column {error.pos + 1}: {error.msg}. {_ONE_A_LINE}"
                ) from None
            yield (place, _checked(columns, name, place, _ONE_A_LINE)), len(line)


def _list_items(text: str, at: int, ending: str, name: str) -> Iterator[tuple[Placed, int]]:
    """Item by item, since only that tells their lines."""
    advice, line, counted, row = "The file must hold one list of JSON objects.", 1, 0, 0
    try:
        while not text.startswith("]", start := _after_space(text, at)):
            columns, at = _DECODER.raw_decode(text, start)
            line, counted = line + text.count("\n", counted, start), start
            place = f"line {line} (row {row})"
            yield (place, _checked(columns, name, place, advice)), at - start
            at, row = _after_space(text, at), row + 1
            if not text.startswith((",", "]"), at):
                raise json.JSONDecodeError("Expecting ',' or ']'", text, at)
            at += text[at] == ","
        if "".join(text[start:].split()) != ending:
            raise json.JSONDecodeError("Expecting the file to end with the list", text, start)
    except json.JSONDecodeError as error:
        raise UserError(f"{name}, line {error.lineno}, column {error.colno}: {error.msg}. {advice}") from None


def _parse(line: str) -> Any:
    try:
        return from_json(line)  # twice as fast, but it refuses very long numbers and half a surrogate pair
    except ValueError:
        return _DECODER.decode(line)


def _after_space(text: str, at: int) -> int:
    return space.end() if (space := _SPACE.match(text, at)) else at


def _checked(columns: Any, name: str, place: str, advice: str) -> dict[str, Any]:
    if not isinstance(columns, dict):
        raise UserError(f"{name}, {place} holds a {type(columns).__name__}. {advice}")
    return columns
