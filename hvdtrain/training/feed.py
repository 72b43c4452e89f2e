"""What every kind of input becomes: passes over the data, as this rank's part of each global batch."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Part:
    """`count` examples from position `start` of a global batch of `size`. If none, `data` is one filler."""

    data: Any
    start: int
    count: int
    size: int


@dataclass(frozen=True)
class Cursor:
    """Where to start reading: after `offset` batches of the pass that follows `passes` whole ones."""

    seed: int
    clock: int = 0
    passes: int = 0
    offset: int = 0
    limit: int | None = None  # no more batches than this will be asked for


class Feed(Protocol):
    steps: int | None  # batches in a pass, if known
    uniform: bool  # whether all examples have the same shapes
    repeatable: bool  # whether it can be read again
    description: dict[str, Any]  # what must not change while a run is resumed

    def read(self, cursor: Cursor) -> Generator[Part, None, None]:
        """The rest of one pass, equally long on all ranks. Every rank must read it in step."""
