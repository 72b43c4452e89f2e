"""Running a function on one micro-batch after another, so that only one is in memory at a time."""

from collections.abc import Callable, Iterable
from itertools import compress
from typing import NamedTuple

import tensorflow as tf

from hvdtrain.backend import composites, xla
from hvdtrain.backend.composites import AnyTensor


class Piece(NamedTuple):
    """One micro-batch, as scalar int32 tensors apart from `picks`. Those with no rows come first, and pick a filler."""

    number: tf.Tensor
    start: tf.Tensor
    rows: tf.Tensor
    picks: tf.Tensor  # the rows of the batch to work on, which are consecutive

    def cut(self, tensor: AnyTensor) -> AnyTensor:
        if composites.is_composite(tensor):
            return composites.rows(tensor, tf.reduce_sum(self.picks[:1]), tf.size(self.picks))
        return tf.gather(tensor, self.picks)


class Results(NamedTuple):
    joined: list[tf.Tensor]  # concatenated on axis 0 over the pieces
    summed: list[tf.Tensor]  # added up over the pieces


def over_pieces(function: Callable[[Piece], Results], length: tf.Tensor, count: tf.Tensor) -> Results:
    """The results of `function` for `count` pieces of `length` rows. The last pieces may have one row more."""
    short, first_long = length // count, count - length % count

    def size_of(is_long: tf.Tensor | bool) -> tf.Tensor:
        return tf.maximum(short + tf.cast(is_long, tf.int32), tf.minimum(length, 1))

    def run(number: tf.Tensor, offsets: tf.Tensor) -> Results:
        start, rows = (
            number * short + tf.maximum(number - first_long, 0),
            short + tf.cast(number >= first_long, tf.int32),
        )
        return function(Piece(number, start, rows, tf.minimum(start + offsets, length - 1)))

    if tf.executing_eagerly():
        return _combined(run(number, tf.range(size_of(number >= first_long))) for number in tf.range(count))
    specs = tf.TensorSpec([], tf.int32), tf.TensorSpec([None], tf.int32)
    traced = tf.function(run, autograph=False).get_concrete_function(*specs)
    if not xla.is_tracing():
        return _in_a_loop(traced, tf.constant(0), count, lambda number: tf.range(size_of(number >= first_long)))
    # A loop under XLA has the same shapes in every pass, so the short and the long pieces each get their own.
    long_offsets, short_offsets = tf.range(size_of(True)), tf.range(size_of(False))
    loops = (tf.constant(0), first_long, lambda _: short_offsets), (first_long, count, lambda _: long_offsets)
    return _combined(_in_a_loop(traced, *loop) for loop in loops)


def _combined(parts: Iterable[Results]) -> Results:
    rows, sums = [], None
    for joined, summed in parts:
        rows.append(joined)
        sums = summed if sums is None else [a + b for a, b in zip(sums, summed, strict=True)]
    return Results([tf.concat(each, 0) for each in zip(*rows, strict=True)], sums or [])


def _in_a_loop(
    traced: tf.types.experimental.ConcreteFunction,
    first: tf.Tensor,
    stop: tf.Tensor,
    offsets: Callable[[tf.Tensor], tf.Tensor],
) -> Results:
    joined, summed = traced.structured_outputs
    # A loop cannot begin a sum whose shape it does not know, so it keeps the terms of those.
    is_known = [like.shape.is_fully_defined() for like in summed]
    kept = [*joined, *(like for like, known in zip(summed, is_known, strict=True) if not known)]
    shapes = [tf.TensorShape([None]).concatenate(like.shape[1:]) for like in kept]
    # XLA compiles the body even of a loop that makes no pass, and that body needs an element to write to.
    passes, room = stop - first, tf.maximum(stop - first, 1)
    arrays = [
        tf.TensorArray(like.dtype, room, infer_shape=False, element_shape=shape)
        for like, shape in zip(kept, shapes, strict=True)
    ]

    def body(number: tf.Tensor, arrays: list[tf.TensorArray], sums: list[tf.Tensor]) -> tuple[object, ...]:
        piece = traced(number, offsets(number))
        values = [*piece.joined, *(term for term, known in zip(piece.summed, is_known, strict=True) if not known)]
        written = [array.write(number - first, value) for array, value in zip(arrays, values, strict=True)]
        return number + 1, written, [a + b for a, b in zip(sums, compress(piece.summed, is_known), strict=True)]

    zeros = [tf.zeros(like.shape, like.dtype) for like in compress(summed, is_known)]
    _, arrays, sums = tf.while_loop(
        lambda number, *_: number < stop, body, (first, arrays, zeros), parallel_iterations=1
    )
    rows = [array.concat() for array in arrays[: len(joined)]]
    known_sums, other_sums = iter(sums), (tf.reduce_sum(array.stack()[:passes], 0) for array in arrays[len(joined) :])
    return Results(
        [
            tf.ensure_shape(each[: tf.shape(each)[0] * tf.sign(passes)], shape)
            for each, shape in zip(rows, shapes, strict=False)
        ],
        [
            tf.ensure_shape(next(known_sums if known else other_sums), like.shape)
            for like, known in zip(summed, is_known, strict=True)
        ],
    )
