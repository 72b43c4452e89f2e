"""Reading ranges of bytes from a shard that is being indexed. In a remote one, each read is a slow request."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from hvdtrain.files.locations import Location
from hvdtrain.runtime.threads import DaemonPool

# Reading this far ahead takes about as long as a few requests, and covers the headers of many records.
_AHEAD_BYTES = 16 * 2**20


def read_all(path: Location, spans: Sequence[tuple[int, int]]) -> list[bytes]:
    """The bytes from each start to each end."""
    if isinstance(path, Path):
        with path.open("rb", buffering=0) as file:
            return [os.pread(file.fileno(), end - start, start) for start, end in spans]
    return DaemonPool(len(spans) if path.is_in_object_store else 1).map(lambda span: path.read_range(*span), spans)


@contextlib.contextmanager
def scanning(path: Location) -> Iterator[Callable[[int, int], bytes]]:
    """Yields a function that returns the bytes from a start to an end. The starts must rise from call to call."""
    if isinstance(path, Path):
        with path.open("rb") as file:

            def from_disk(start: int, end: int) -> bytes:
                file.seek(start)
                return file.read(end - start)

            yield from_disk
        return
    size, first, block = path.stat().st_size, 0, b""

    def from_block(start: int, end: int) -> bytes:
        nonlocal first, block
        if end > first + len(block):
            first, block = start, path.read_range(start, min(start + _AHEAD_BYTES, size))
        return block[start - first : end - first]

    yield from_block
