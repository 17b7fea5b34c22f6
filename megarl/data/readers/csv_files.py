"""CSV and TSV, as spreadsheets and pandas save them."""

import ast
import csv
import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain
from typing import Any, TextIO

from megarl.data.columns import STATEMENT_COLUMNS
from megarl.data.readers.blocks import Placed, plain_name
from megarl.errors import UserError
from megarl.sandbox.foreign import FOREIGN_CODE

# Here `[1, 2]` is what somebody wrote, and no list.
_TEXT_COLUMNS = {*STATEMENT_COLUMNS, "answer", "ground_truth", "solution", "completion"}
_MESSAGES = re.compile(r"""\[\s*\{.*["']role["']""", re.DOTALL)
# 12,5 and 1.234,5, but not 1,234.
_DECIMAL_COMMA = re.compile(r"-?(?![1-9]\d{0,2},\d{3}$)\d+([.\s]\d{3})*,\d+")
# pandas prints a list that came from Parquet as numpy does: ['a' 'b'], or array(['a', 'b'], dtype=object).
_ARRAY_PART = re.compile(
    r"""array(?=\()|,\s*dtype=[^()]*|('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\w.)\]}])(\s++(?=-?[\w'"{\[]))?"""
)
_QUOTE = "Put a cell that holds a separator, a quote or a line break in quotes, and double its own quotes."


def csv_rows(file: TextIO, name: str) -> Iterator[tuple[Placed, int]]:
    head, separator = _opening(file, name)
    records = _records(chain(head, file), separator, f"{separator} " in "".join(head), name)
    header_line, header = next(records, (0, []))
    names = [cell.strip() for cell in header]
    if twice := next((each for each in names if each and names.count(each) > 1), None):
        raise UserError(f"{name}, line {header_line}: two columns are named `{twice}`. Rename one.")
    named = [(position, each, plain_name(each)) for position, each in enumerate(names) if each]
    width = named[-1][0] + 1 if named else 0
    answers = [position for position, _, plain in named if plain in ("answer", "ground_truth")]
    for line, cells in records:
        if len(cells) > width and any(map(str.strip, cells[width:])):
            raise UserError(
                f"{name}, line {line} has more cells than the header on line {header_line} has names. "
                f"The header must be the first line. {_QUOTE}"
            )
        if cells != header:  # which comes again where files were joined
            cells += [""] * (width - len(cells))
            columns = {each: _value(cells[position], plain) for position, each, plain in named}
            if separator == ";" and answers and _DECIMAL_COMMA.fullmatch(answer := cells[answers[0]].strip()):
                raise UserError(
                    f"{name}, line {line}: the answer {answer} may have a decimal comma. Write a number with "
                    "a point, and a list with a space after each comma."
                )
            yield (f"line {line}", columns), sum(map(len, cells))


def _opening(file: TextIO, name: str) -> tuple[list[str], str]:
    """The lines up to the header, and the separator."""
    head = []
    for text in file:
        head.append(text)
        if text.strip():
            break
    # Names hold no separators, so the header tells which one is in use.
    separator = max(",;\t|", key="".join(head[-1:]).count)
    if head and head[-1].lower().startswith("sep="):  # Excel's hint
        head[-1] = "\n"
    elif head and separator not in head[-1] and name.lower().endswith((".tsv", ".tsv.gz")):
        separator = "\t"
    return head, separator


def _records(
    lines: Iterable[str], separator: str, is_spaced: bool, name: str
) -> Iterator[tuple[int, list[str]]]:
    """Each with the line on which it starts. Blank ones are left out."""
    csv.field_size_limit(sys.maxsize)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=is_spaced, strict=True)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{name}, line {line}: {error}. {_QUOTE}") from None


def _value(cell: str, column: str) -> Any:
    """A cell is text, unless it spells a list or an object: in JSON, or in Python as pandas writes it."""
    if not (text := cell.strip()):
        return None
    if text[0] in "[{" and column not in _TEXT_COLUMNS and (column != "prompt" or _MESSAGES.match(text)):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            text = _ARRAY_PART.sub(lambda part: (part[1] or "") + ("," if part[2] else ""), text)
            if isinstance(value := ast.literal_eval(ast.parse(text, FOREIGN_CODE, "eval")), list | dict):
                return value
        if column == "prompt":
            return []  # which is refused. As text, these broken messages would be completed
    return cell
