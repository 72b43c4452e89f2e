"""Grouping tensors into messages."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import tensorflow as tf

Shape: TypeAlias = "Sequence[int] | tf.Tensor"


class Route(NamedTuple):
    """How a joined bucket is summed. `start` returns the wait, and `shapes` are those of the tensors that arrive."""

    start: Callable[[tf.Tensor], Callable[[], tf.Tensor]]
    shapes: Sequence[Shape]


def fill(entries: Iterable[tuple[int, tf.DType, int]], limit: int) -> list[list[int]]:
    """Group (index, type, number of elements) in order, into buckets of one type and at most `limit` bytes.

    An entry over the limit has a bucket to itself.
    """
    buckets: list[list[int]] = []
    filling: dict[tf.DType, tuple[list[int], int]] = {}
    for index, dtype, elements in entries:
        size = elements * dtype.size
        bucket, used = filling.get(dtype, ([], 0))
        if not bucket or used + size > limit:
            bucket, used = [], 0
            buckets.append(bucket)
        bucket.append(index)
        filling[dtype] = bucket, used + size
    return buckets


def join(tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """One message for tensors of one type. A tensor on its own is not copied."""
    return tensors[0] if len(tensors) == 1 else tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], 0)


def split(joined: tf.Tensor, shapes: Sequence[Shape]) -> list[tf.Tensor]:
    """The tensors that `join` was given."""
    sizes = [tf.reduce_prod(shape) if tf.is_tensor(shape) else math.prod(shape) for shape in shapes]
    pieces = [joined] if len(shapes) == 1 else tf.split(joined, sizes)
    return [tf.reshape(piece, shape) for piece, shape in zip(pieces, shapes, strict=True)]


def shapes_of(tensors: Sequence[tf.Tensor]) -> list[Shape]:
    return [tensor.shape if tensor.shape.is_fully_defined() else tf.shape(tensor) for tensor in tensors]
