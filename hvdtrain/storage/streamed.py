"""Arrays that pass through a rank in pieces, so that it never holds all of a checkpoint."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

PIECE_BYTES = 16 * 2**20
_END_OF_STRING = b"."


@dataclass(frozen=True)
class Streamed:
    """`pieces` yields the elements in order, as flat arrays. A pickled copy has only the shape and the type."""

    shape: tuple[int, ...]
    dtype: np.dtype
    pieces: Callable[[], Iterator[np.ndarray]] | None = None

    def __reduce__(self) -> tuple[type["Streamed"], tuple[object, ...]]:
        return Streamed, (self.shape, self.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


Array: TypeAlias = np.ndarray | Streamed


def lengths(size: int, dtype: np.dtype) -> list[int]:
    """Of the pieces of so many elements."""
    most = max(1, PIECE_BYTES // dtype.itemsize)
    return [min(most, size - start) for start in range(0, size, most)]


def pieces_of(array: Array) -> Iterator[np.ndarray]:
    if isinstance(array, Streamed):
        assert array.pieces is not None, "another rank has this array"
        yield from array.pieces()
        return
    rest = array.reshape(-1)
    for length in lengths(rest.size, rest.dtype):
        yield rest[:length]
        rest = rest[length:]


def packed(array: np.ndarray) -> np.ndarray:
    """Strings as NumPy's bytes of one width. Those lose any zeros at their end, so each gets a last byte."""
    if array.dtype.kind not in "OS":
        return array
    return np.array([text + _END_OF_STRING for text in array.ravel().tolist()], bytes).reshape(array.shape)


def unpacked(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind != "S":
        return array
    return np.array([text[:-1] for text in array.ravel().tolist()], object).reshape(array.shape)
