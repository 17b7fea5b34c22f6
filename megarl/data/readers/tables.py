"""Parquet files and Hugging Face data sets. Their rows stay in Arrow until they are asked for."""

import json
from collections.abc import Hashable, Iterable, Iterator, Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from megarl.data.readers.blocks import BLOCK_BYTES, Block, Placed, plain_name
from megarl.errors import UserError

_MOST_ROWS = 1024
_ITEM_BYTES = 32  # allows for a number, or for what a chat template puts around a message


@dataclass(frozen=True)
class _Rows:
    table: pa.Table
    first: int

    def __getitem__(self, position: int) -> Placed:
        (row,) = self.table.slice(position, 1).to_pylist(maps_as_pydicts="lossy")
        columns = {field.name: _decoded(row[field.name], field.type) for field in self.table.schema}
        return f"row {self.first + position} (from 0)", columns


def parquet_blocks(path: Path, name: str, prompt_columns: Set[str]) -> Iterator[Block]:
    try:
        # With these settings a row group, which may be the whole file, is never in memory at once.
        with pq.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            groups = map(file.metadata.row_group, range(file.num_row_groups))
            rows = _rows_per_block(file.metadata.num_rows, sum(group.total_byte_size for group in groups))
            yield from _blocks(map(pa.table, file.iter_batches(rows, use_threads=False)), prompt_columns)
    except pa.ArrowException as error:
        raise UserError(f"Cannot read {name} as Parquet: {error}") from None
    pa.default_memory_pool().release_unused()


def data_set_blocks(data_set: Any, prompt_columns: Set[str]) -> Iterator[Block]:
    tables = data_set.with_format("arrow").iter(_rows_per_block(len(data_set), data_set.data.nbytes))
    # A slice would be pickled with all that it was cut from.
    return _blocks((table.take(np.arange(len(table))) for table in tables), prompt_columns)


def _rows_per_block(rows: int, size: int) -> int:
    return min(4 * BLOCK_BYTES * rows // (size + 1) + 1, _MOST_ROWS)


def _blocks(tables: Iterable[pa.Table], prompt_columns: Set[str]) -> Iterator[Block]:
    first = 0
    for table in tables:
        kinds: dict[Hashable, int] = {}
        prompt_bytes = np.zeros(len(table), int)
        for name, column in zip(table.column_names, table.columns, strict=True):
            if plain_name(name) in prompt_columns:
                prompt_bytes += _text_bytes(column.combine_chunks())
            if name == "data_source":
                kinds |= {str(value): position for position, value in enumerate(column.to_pylist())}
            if 0 < column.null_count < len(column):
                kinds |= {(name, null): pc.index(column.is_null(), null).as_py() for null in (False, True)}
        yield Block(
            _Rows(table.replace_schema_metadata(), first), table.column_names, prompt_bytes.tolist(), kinds
        )
        first += len(table)


def _text_bytes(array: pa.Array) -> np.ndarray:
    """For each value, of all the text inside it."""
    if isinstance(array, pa.ExtensionArray):
        return _text_bytes(array.storage)
    if isinstance(array, pa.StructArray):
        return sum(map(_text_bytes, array.flatten()), np.zeros(len(array), int))
    if isinstance(array, pa.ListArray | pa.LargeListArray) and not isinstance(array, pa.MapArray):
        owners = np.repeat(np.arange(len(array)), array.value_lengths().fill_null(0))
        return np.bincount(owners, _text_bytes(array.flatten()) + _ITEM_BYTES, len(array)).astype(int)
    if isinstance(array, pa.StringArray | pa.LargeStringArray):
        return pc.binary_length(array).fill_null(0).to_numpy()
    return np.array([len(str(value).encode()) for value in array.to_pylist()], int)


def _decoded(value: Any, kind: pa.DataType) -> Any:
    """`datasets` keeps values that differ in shape as JSON text."""
    if isinstance(value, str) and isinstance(kind, pa.JsonType):
        return json.loads(value)
    if isinstance(value, list) and hasattr(kind, "value_type"):
        return [_decoded(item, kind.value_type) for item in value]
    if isinstance(value, dict) and isinstance(kind, pa.StructType):
        return {field.name: _decoded(value[field.name], field.type) for field in kind}
    return value
