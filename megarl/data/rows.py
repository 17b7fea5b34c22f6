"""Finds the files of a source, and the reader for each."""

import gzip
import zlib
from bisect import bisect_right
from collections.abc import Iterator, Set
from contextlib import contextmanager
from itertools import accumulate
from pathlib import Path

from megarl.config.data import DataConfig, Source
from megarl.config.packaged import data_path
from megarl.data.columns import ground_truth
from megarl.data.readers.blocks import Block, in_blocks
from megarl.data.readers.csv_files import csv_rows
from megarl.data.readers.hub import open_data_set
from megarl.data.readers.json_files import json_rows
from megarl.data.store import Row, StoredRows
from megarl.errors import UserError

__all__ = ["Row", "Rows", "check_files", "ground_truth", "read_rows"]

_FORMATS = "megarl reads .jsonl, .json, .csv and .tsv in UTF-8, each also as .gz, and .parquet."


def check_files(data: DataConfig) -> None:
    """Finds a mistyped path before the libraries have taken seconds to load."""
    for name in data.files:
        with _explaining(name):
            Path(name).stat()


class Rows:
    """All the rows of a source, numbered through its files."""

    def __init__(
        self,
        source: Source,
        prompt_columns: Set[str] = frozenset(),
        usual_splits: tuple[str, ...] = ("train",),
    ) -> None:
        self.source = source
        if source.is_hub_name or data_path(source.path).is_dir():
            self.files = [_open_data_set(source, prompt_columns, usual_splits)]
        elif not (paths := source.paths):
            raise UserError(f"No file matches {source.path}.")
        elif source.config or source.split:
            raise UserError(f"{source.path} is no Hugging Face data set, so leave out `config` and `split`.")
        else:
            names = [source.path] if paths == [data_path(source.path)] else map(str, paths)
            self.files = [_open_file(*each, prompt_columns) for each in zip(paths, names, strict=True)]
        self.firsts = [0, *accumulate(map(len, self.files))]
        self.names = list(dict.fromkeys(name for file in self.files for name in file.index.names))
        self.size = sum(file.index.offsets[-1] for file in self.files)  # in bytes, unpacked

    def __len__(self) -> int:
        return self.firsts[-1]

    def __getitem__(self, number: int) -> Row:
        file = bisect_right(self.firsts, number) - 1
        return self.files[file][number - self.firsts[file]]


def read_rows(source: str) -> Iterator[Row]:
    return (row for file in Rows(Source(path=source)).files for row in file)


def _open_data_set(source: Source, prompt_columns: Set[str], usual_splits: tuple[str, ...]) -> StoredRows:
    from megarl.data.readers.tables import data_set_blocks

    data_set = open_data_set(source, usual_splits)
    files = [Path(file["filename"]) for file in data_set.cache_files]
    terms = f"{source.split} {sorted(prompt_columns)}"
    return StoredRows(str(source), files, data_set_blocks(data_set, prompt_columns), terms)


def _open_file(path: Path, name: str, prompt_columns: Set[str]) -> StoredRows:
    with _explaining(name):
        terms = f"{path.suffixes} {sorted(prompt_columns)}"
        return StoredRows(name, [path], _blocks(path, name, prompt_columns), terms)


def _blocks(path: Path, name: str, prompt_columns: Set[str]) -> Iterator[Block]:
    plain = Path(path.name.lower().removesuffix(".gz"))
    with _explaining(name):
        if plain.suffix == ".parquet":
            from megarl.data.readers.tables import parquet_blocks

            yield from parquet_blocks(path, name, prompt_columns)
        else:
            opener = gzip.open if path.suffix.lower() == ".gz" else open
            read = csv_rows if plain.suffix in (".csv", ".tsv") else json_rows
            with opener(path, "rt", encoding="utf-8-sig") as file:
                yield from in_blocks(read(file, name), prompt_columns)


@contextmanager
def _explaining(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(
            f"Cannot read the data file {name}: {getattr(error, 'strerror', 0) or error}."
        ) from None
    except UnicodeDecodeError:
        raise UserError(f"{name} is not UTF-8 text. {_FORMATS} In Excel, save as CSV UTF-8.") from None
    except RecursionError:
        raise UserError(f"{name} has a row that is nested too deeply to read.") from None
