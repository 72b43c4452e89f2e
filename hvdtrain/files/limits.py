"""How large and how deeply nested the files that we parse may be. docs/reference/file-limits.md lists these."""

import contextlib
import functools
import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Concatenate, ParamSpec, TypeVar

from hvdtrain.errors import InputError
from hvdtrain.files.locations import Location

P = ParamSpec("P")
T = TypeVar("T")
L = TypeVar("L", bound=Location)

_MIB, _GIB = 2**20, 2**30
_WRONG_FILE = "check that it is the right file"


class Exceeded(InputError):
    """A file is past a limit, or does not fit in memory."""


@dataclass(frozen=True)
class Limit:
    most: int
    unit: str
    of: str
    fix: str = _WRONG_FILE

    def __str__(self) -> str:
        if self.unit != "bytes":
            return f"{self.most:,} {self.unit}"
        return f"{self.most / _GIB:g} GiB" if self.most >= _GIB else f"{self.most / _MIB:g} MiB"

    def exceeded_by(self, subject: object) -> Exceeded:
        return Exceeded(f"{subject} is over the limit of {self} for {self.of}; {self.fix}")

    def require(self, found: float, subject: object) -> None:
        if found > self.most:
            raise self.exceeded_by(subject)


@dataclass(frozen=True)
class Table:
    """The limits of a text file that is read line by line."""

    size: Limit
    lines: Limit
    line_length: Limit

    @classmethod
    def of(cls, kind: str, size: int, lines: int, line_length: int) -> "Table":
        return cls(
            Limit(size, "bytes", kind),
            Limit(lines, "lines", kind),
            Limit(line_length, "characters", f"a line of {kind}"),
        )


HOSTS = Table.of("a host file", 16 * _MIB, 1_000_000, 4096)
IMAGE_LIST = Table.of("a list of images", _GIB, 10_000_000, 65_536)
RECORDS = Table.of("a run's records", 4 * _GIB, 20_000_000, 250_000_000)

SETTINGS = Limit(64 * _MIB, "bytes", "settings")
NESTING = Limit(100, "levels of nesting", "JSON")

ANNOTATIONS = Limit(4 * _GIB, "bytes", "an annotation file", "split it, or store its masks as compressed RLE")
CATEGORIES = Limit(100_000, "categories", "an annotation file", "list only those that are used")
OBJECTS = Limit(20_000, "objects", "one image", "cut the image into tiles")
POLYGONS = Limit(10_000, "polygons", "one object", "store the mask as RLE")
OUTLINE = Limit(2_000_000, "pixels of outline", "one object", "store the mask as RLE")

IMAGE = Limit(_GIB, "bytes", "an image", "scale it down, or cut it into tiles")
# Pillow's own limit, which it enforces before it tells the size.
PIXELS = Limit(178_956_970, "pixels", "an image", "scale it down, or cut it into tiles")

DIGITS = Limit(2 * _GIB, "bytes", "MNIST's data, once unpacked")
MAP = Limit(2**28, "values", "one map", "cut the maps into patches")
WEIGHTS = Limit(4 * _GIB, "bytes", "a backbone's weights")
CHECKPOINT_META = Limit(_GIB, "bytes", "a checkpoint's meta.json")
TFRECORD = Limit(_GIB, "bytes", "one TFRecord", "write smaller examples")

# Checkpoints and embeddings are as large as the user's model and data, so only their compression is limited.
EXPANSION = Limit(100, "times its own size", "what a file unpacks to", "save it without compression")
_ANY_EXPANSION = 256 * _MIB


def require_modest_expansion(unpacked: int, size: int, subject: object) -> None:
    if unpacked > _ANY_EXPANSION:
        EXPANSION.require(unpacked / size, subject)


def read_stream(stream: IO[bytes] | io.BufferedIOBase, limit: Limit, subject: object) -> bytes:
    """All that is left of a stream whose length may be unknown, or endless."""
    content = io.BytesIO()
    while piece := stream.read(_MIB):
        limit.require(content.tell() + len(piece), subject)
        content.write(piece)
    return content.getvalue()


def read_bytes(path: Location, limit: Limit) -> bytes:
    """A plain file that is too large is refused unread."""
    limit.require(path.stat().st_size, path)
    with path.open("rb") as file:
        return read_stream(file, limit, path)


def within_memory(reader: Callable[Concatenate[L, P], T]) -> Callable[Concatenate[L, P], T]:
    """Make a reader name its file if that is within the limits, and still too much for a job with a cap on memory."""

    @functools.wraps(reader)
    def guarded(path: L, /, *args: P.args, **kwargs: P.kwargs) -> T:
        # Leaving the block frees what the reader held, which makes room for the message.
        with contextlib.suppress(MemoryError):
            return reader(path, *args, **kwargs)
        raise Exceeded(f"{path} does not fit in the memory that this process may use; {_WRONG_FILE}, or allow more")

    return guarded
