"""A few neighbouring rows, with what is cheap to learn about them in passing."""

from collections.abc import Hashable, Iterable, Iterator, Set
from typing import Any, NamedTuple, Protocol

# Drawing one row reads its whole block.
BLOCK_BYTES = 1 << 16

type Placed = tuple[str, dict[str, Any]]  # a place such as "line 7", and the columns there


class PlacedRows(Protocol):
    def __getitem__(self, position: int, /) -> Placed: ...


class Block(NamedTuple):
    rows: PlacedRows
    names: list[str]  # of all columns
    prompt_bytes: list[int]  # for each row, of the columns that can end up in its prompt
    kinds: dict[Hashable, int]  # a row of each kind. Kinds differ in their columns' types or in `data_source`


def plain_name(name: str) -> str:
    """`Ground Truth` is `ground_truth`."""
    return "_".join(name.lower().split())


def in_blocks(rows: Iterable[tuple[Placed, int]], prompt_columns: Set[str]) -> Iterator[Block]:
    """Each row comes with its length in the file."""
    pending, filled = [], 0
    for row, length in rows:
        pending.append(row)
        if (filled := filled + length) >= BLOCK_BYTES:
            yield _block(pending, prompt_columns)
            pending, filled = [], 0
    if pending:
        yield _block(pending, prompt_columns)


def _block(rows: list[Placed], prompt_columns: Set[str]) -> Block:
    kinds: dict[Hashable, int] = {}
    for position, (_, columns) in enumerate(rows):
        kinds.setdefault((*columns, *map(type, columns.values()), str(columns.get("data_source"))), position)
    names = list(dict.fromkeys(name for position in kinds.values() for name in rows[position][1]))
    lengths = [
        [len(str(columns.get(name, "")).encode(errors="replace")) for _, columns in rows]
        for name in names
        if plain_name(name) in prompt_columns
    ]
    return Block(rows, names, list(map(sum, zip([0] * len(rows), *lengths, strict=True))), kinds)
