"""Ragged and sparse tensors, which TensorFlow calls composite: each consists of several dense tensors.

The functions here take a dense tensor too, so that their callers need no cases. A sparse tensor must be in row order.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from hvdtrain.backend import private

AnyTensor: TypeAlias = "tf.Tensor | tf.RaggedTensor | tf.SparseTensor"


def is_composite(value: object) -> bool:
    return isinstance(value, tf.RaggedTensor | tf.SparseTensor)


def spec_of(tensor: AnyTensor) -> tf.TypeSpec:
    """The type of tensors like this one, with any number of rows."""
    shape = [None, *tensor.shape[1:]]
    if isinstance(tensor, tf.RaggedTensor):
        return tf.RaggedTensorSpec(shape, tensor.dtype, tensor.ragged_rank, tensor.row_splits.dtype)
    return (tf.SparseTensorSpec if isinstance(tensor, tf.SparseTensor) else tf.TensorSpec)(shape, tensor.dtype)


def kind_of(tensor: AnyTensor) -> str:
    """The same for tensors whose specs differ only in the lengths of their axes."""
    kind = f"{tensor.dtype.name}:{tensor.shape.rank}"
    if isinstance(tensor, tf.RaggedTensor):
        return f"{kind}:ragged:{tensor.ragged_rank}:{tensor.row_splits.dtype.name}"
    return f"{kind}:sparse" if isinstance(tensor, tf.SparseTensor) else kind


def rows(tensor: AnyTensor, start: "int | tf.Tensor", count: "int | tf.Tensor") -> AnyTensor:
    if not isinstance(tensor, tf.SparseTensor):
        return tensor[start : start + count]
    first, length = (tf.cast([number], tf.int64) for number in (start, count))
    others = tensor.dense_shape[1:]
    part = tf.sparse.slice(tensor, tf.concat([first, tf.zeros_like(others)], 0), tf.concat([length, others], 0))
    return _shaped_like(tensor, part)


class SparseRows:
    """A sparse tensor with an index of its rows, from which any can be taken without a search."""

    def __init__(self, tensor: tf.SparseTensor) -> None:
        self.shape, self._indexed = tensor.shape, private.index_sparse_rows(tensor)

    def __getitem__(self, indices: np.ndarray) -> tf.SparseTensor:
        return private.take_sparse_rows(self._indexed, indices)


def values_of(tensor: AnyTensor) -> tf.Tensor:
    """The dense tensor that holds the values. Those of one row come before those of the next."""
    if isinstance(tensor, tf.RaggedTensor):
        return tensor.flat_values
    return tensor.values if isinstance(tensor, tf.SparseTensor) else tensor


def with_values(tensor: AnyTensor, values: tf.Tensor) -> AnyTensor:
    if isinstance(tensor, tf.RaggedTensor):
        return tensor.with_flat_values(values)
    return _shaped_like(tensor, tensor.with_values(values)) if isinstance(tensor, tf.SparseTensor) else values


def to_parts(tensor: AnyTensor) -> list[tf.Tensor]:
    """Dense tensors that describe the rows. Concatenating each over several tensors concatenates those tensors."""
    if isinstance(tensor, tf.RaggedTensor):
        return [tensor.flat_values, *tensor.nested_row_lengths()]
    if isinstance(tensor, tf.SparseTensor):
        count, owners = tensor.dense_shape[0], tensor.indices[:, 0]
        lengths = tf.math.unsorted_segment_sum(tf.ones_like(owners), owners, count)
        return [tensor.values, lengths, tensor.indices[:, 1:], tensor.dense_shape[None, 1:]]
    return [tensor]


def from_parts(like: AnyTensor, parts: Sequence[tf.Tensor]) -> AnyTensor:
    """The inverse of `to_parts`, for a tensor of the same kind as `like`."""
    if isinstance(like, tf.RaggedTensor):
        return tf.RaggedTensor.from_nested_row_lengths(parts[0], parts[1:], validate=False)
    if isinstance(like, tf.SparseTensor):
        values, lengths, places, shapes = parts
        count = tf.size(lengths, tf.int64)
        indices = tf.concat([tf.repeat(tf.range(count), lengths)[:, None], places], 1)
        return _shaped_like(like, tf.SparseTensor(indices, values, tf.concat([[count], tf.reduce_max(shapes, 0)], 0)))
    return parts[0]


def concatenate(tensors: Sequence[AnyTensor]) -> AnyTensor:
    """Along the rows. Sparse tensors may differ in their other axes, and the result has the longest of each."""
    return from_parts(tensors[0], [tf.concat(parts, 0) for parts in zip(*map(to_parts, tensors), strict=True)])


def _shaped_like(like: tf.SparseTensor, tensor: tf.SparseTensor) -> tf.SparseTensor:
    """In a graph, a new sparse tensor does not know the lengths of its axes, and layers need them."""
    if not tf.executing_eagerly():
        tensor.set_shape([None, *like.shape[1:]])
    return tensor
