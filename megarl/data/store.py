"""Gives any row of a file by its number. A large file's rows wait on disk, in one copy for a node's ranks."""

import atexit
import fcntl
import hashlib
import os
import pickle
import tempfile
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from io import BytesIO
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from megarl.data.readers.blocks import Block, PlacedRows
from megarl.errors import UserError
from megarl.runtime.placement import allow_many_files, under_torchrun
from megarl.runtime.pulse import PULSE

_MOST_BYTES_IN_MEMORY = 1 << 20
_MOST_KINDS = 500
_named_copies: set[Path] = set()


class Row(NamedTuple):
    origin: str  # file and line, for messages
    columns: dict[str, Any]


@dataclass
class Index:
    offsets: list[int] = field(default_factory=lambda: [8])  # of each block and of the end, in the copy
    firsts: list[int] = field(default_factory=list)  # each block's first row
    names: dict[str, None] = field(default_factory=dict)
    prompt_bytes: array = field(default_factory=lambda: array("q"))
    kinds: dict[Hashable, int] = field(default_factory=dict)


class StoredRows:
    def __init__(self, name: str, files: Sequence[Path], blocks: Iterable[Block], terms: str) -> None:
        """`terms` is all that `blocks` depend on, apart from the content of `files`."""
        self.name, self._files = name, files
        self._read: Callable[[int, int], bytes]
        if sum(path.stat().st_size for path in files) <= _MOST_BYTES_IN_MEMORY:
            _write(copy := BytesIO(), blocks)
            content = copy.getvalue()
            self._read = lambda start, end: content[start:end]
        else:
            descriptor = _shared_copy(hashlib.sha256(f"{self.digest} {terms}".encode()).hexdigest(), blocks)
            weakref.finalize(self, os.close, descriptor)
            # Not mapped, so that the pages which were read do not count as this process's memory.
            self._read = lambda start, end: os.pread(descriptor, end - start, start)
        start = int.from_bytes(self._read(0, 8))
        size = int.from_bytes(self._read(start, start + 8))
        self.index: Index = pickle.loads(self._read(start + 8, start + 8 + size))

    @cached_property
    def digest(self) -> str:
        digests = []
        for path in self._files:
            with path.open("rb") as file:
                digests.append(hashlib.file_digest(file, "sha256").hexdigest())
            PULSE.tick()
        return " ".join(digests)

    def __len__(self) -> int:
        return len(self.index.prompt_bytes)

    def __getitem__(self, number: int) -> Row:
        block = bisect_right(self.index.firsts, number) - 1
        place, columns = _load(self, block)[number - self.index.firsts[block]]
        return Row(f"{self.name}, {place}", columns)

    def __iter__(self) -> Iterator[Row]:
        return map(self.__getitem__, range(len(self)))


@atexit.register
def unname_copies() -> None:
    """For when all ranks have opened them. From then on they go with the processes, however those end."""
    while _named_copies:
        _named_copies.pop().unlink(missing_ok=True)


@lru_cache(maxsize=1)
def _load(rows: StoredRows, block: int) -> PlacedRows:
    return pickle.loads(rows._read(*rows.index.offsets[block : block + 2]))


def _shared_copy(key: str, blocks: Iterable[Block]) -> int:
    """The first rank to come writes it, and the others wait."""
    path = Path(tempfile.gettempdir()) / f"megarl-rows-{os.getuid()}-{key[:32]}"
    advice = "A large data file is unpacked there. Set TMPDIR to a folder with room."
    allow_many_files()
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        if os.fstat(descriptor).st_uid != os.getuid():  # it will be unpickled
            raise UserError(f"{path} belongs to another user. {advice}")
        _named_copies.add(path)
        if not under_torchrun():  # no other rank will look for it
            unname_copies()
        with PULSE.waiting():
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        try:
            if not any(os.pread(descriptor, 8, 0)):
                with open(descriptor, "wb", closefd=False) as copy:
                    _write(copy, blocks)
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. {advice}") from None
    return descriptor


def _write(copy: BinaryIO, blocks: Iterable[Block]) -> None:
    """The first eight bytes tell where the index is. They are written last, so they mark a whole copy."""
    index = Index()
    copy.write(bytes(8))
    for block in blocks:
        index.firsts.append(first := len(index.prompt_bytes))
        index.offsets.append(index.offsets[-1] + copy.write(pickle.dumps(block.rows)))
        index.names |= dict.fromkeys(block.names)
        index.prompt_bytes.extend(block.prompt_bytes)
        for kind, position in block.kinds.items():
            if len(index.kinds) < _MOST_KINDS:
                index.kinds.setdefault(kind, first + position)
        PULSE.tick()
    packed = pickle.dumps(index)
    copy.write(len(packed).to_bytes(8) + packed)
    copy.seek(0)
    copy.write(index.offsets[-1].to_bytes(8))
