"""Running a function on one piece of a batch after another, so that only one is in memory at a time."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from hvdtrain.parallel import step_hooks
from hvdtrain.runtime.errors import InputError


class Results(NamedTuple):
    joined: list[tf.Tensor]  # on axis 0
    summed: list[tf.Tensor]


def over_pieces(function: Callable[[tf.Tensor], Results], count: tf.Tensor) -> Results:
    """The results of `function(index)` for each index below `count`, which is at least 1."""
    return _one_by_one(function, int(count)) if tf.executing_eagerly() else _in_a_loop(function, count)


def _one_by_one(function: Callable[[tf.Tensor], Results], count: int) -> Results:
    rows, sums = [], None
    for index in range(count):
        joined, summed = function(tf.constant(index))
        rows.append(joined)
        sums = summed if sums is None else [a + b for a, b in zip(sums, summed, strict=True)]
    return Results([tf.concat(parts, 0) for parts in zip(*rows, strict=True)], sums or [])


def _in_a_loop(function: Callable[[tf.Tensor], Results], count: tf.Tensor) -> Results:
    traced = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec([], tf.int32))
    if step_hooks.has_unkeyed_draws(traced.graph):
        raise InputError(
            "a micro-batch is run twice, and tf.random would draw other numbers the second time; "
            "draw with keras.random or a Keras layer"
        )
    joined, summed = traced.structured_outputs
    shapes = [tf.TensorShape([None]).concatenate(like.shape[1:]) for like in joined]
    arrays = [
        tf.TensorArray(like.dtype, count, infer_shape=False, element_shape=shape)
        for like, shape in zip(joined, shapes, strict=True)
    ]
    known = [like.shape.is_fully_defined() for like in summed]
    zeros = [tf.zeros(like.shape if fixed else (), like.dtype) for like, fixed in zip(summed, known, strict=True)]

    def body(index: tf.Tensor, arrays: list[tf.TensorArray], sums: list[tf.Tensor]) -> tuple[object, ...]:
        piece = traced(index)
        written = [array.write(index, rows) for array, rows in zip(arrays, piece.joined, strict=True)]
        return index + 1, written, [a + b for a, b in zip(sums, piece.summed, strict=True)]

    loose = [like.shape if fixed else tf.TensorShape(None) for like, fixed in zip(summed, known, strict=True)]
    _, arrays, sums = tf.while_loop(
        lambda index, *_: index < count,
        body,
        (tf.constant(0), arrays, zeros),
        shape_invariants=(tf.TensorShape([]), [tf.TensorShape(None)] * len(arrays), loose),
        parallel_iterations=1,
    )
    return Results(
        [tf.ensure_shape(array.concat(), shape) for array, shape in zip(arrays, shapes, strict=True)],
        [tf.ensure_shape(total, like.shape) for total, like in zip(sums, summed, strict=True)],
    )
