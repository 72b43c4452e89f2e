"""Sparse gradients, which travel as slices and are never made dense.

Adam squares each slice before it adds those of one row, so the optimizer must see the slices that one process
would. That has one for each lookup. A lookup that all examples share, such as that of a position, is one lookup.
"""

import types

import tensorflow as tf

from hvdtrain.parallel import batch_slice
from hvdtrain.parallel.collectives import Exchange

_SHARED = "shared_lookups"

_usage = types.SimpleNamespace(has_gathered=False)


def has_gathered() -> bool:
    """Whether this process has ever sent a sparse gradient."""
    return bool(_usage.has_gathered)


def gather(exchange: Exchange, values: tf.Tensor, rows: tf.Tensor, *, shared: bool) -> tuple[tf.Tensor, tf.Tensor]:
    """All ranks' slices. If `shared`, those for the same row at the same place in each rank's list are added."""
    _usage.has_gathered = True
    if not shared:
        return exchange.concatenate(values), exchange.concatenate(rows)
    places = tf.range(tf.size(rows, tf.int64))
    values, lookups = exchange.concatenate(values), exchange.concatenate(tf.stack([places, rows], axis=1))
    lookups, which = tf.raw_ops.UniqueV2(x=lookups, axis=[0])
    return tf.math.unsorted_segment_sum(values, which, tf.shape(lookups)[0]), lookups[:, 1]


def as_shared(rows: tf.Tensor) -> tf.Tensor:
    """Lookups that `is_shared` will recognise, though they have come through a loop over the examples."""
    return tf.identity(rows, name=_SHARED)


def is_shared(rows: tf.Tensor) -> bool:
    """Whether these lookups would be the same for any examples. That can be told only inside one of our steps."""
    if batch_slice.notes() is None:
        return False
    if tf.executing_eagerly():
        return len(rows) > 1 and bool(tf.reduce_all(rows == tf.range(len(rows), dtype=rows.dtype)))
    # A step is traced for any number of examples, so a number that is known does not follow theirs.
    return rows.shape[0] is not None or not _follows_examples(rows)


def _follows_examples(tensor: tf.Tensor) -> bool:
    """Whether it is computed from an input, other than from the length of an axis that is not the first."""
    pending, seen = [tensor], set()
    while pending:
        tensor = pending.pop()
        if tensor.op.type == "Placeholder":
            return True
        if tensor.op not in seen and not _is_later_length(tensor) and _SHARED not in tensor.op.name:
            seen.add(tensor.op)
            pending += tensor.op.inputs
    return False


def _is_later_length(tensor: tf.Tensor) -> bool:
    op = tensor.op
    if op.type not in ("StridedSlice", "Unpack") or op.inputs[0].op.type != "Shape" or tensor.shape.rank != 0:
        return False
    axis = tensor.value_index if op.type == "Unpack" else tf.get_static_value(op.inputs[1])
    rank = op.inputs[0].shape[0]
    return axis is not None and rank is not None and bool(axis % rank)
