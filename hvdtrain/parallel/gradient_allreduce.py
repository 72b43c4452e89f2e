"""Summing one list of gradients over the ranks: dense ones in buckets, and sparse ones as slices."""

import math
import zlib
from collections.abc import Callable, Sequence

import tensorflow as tf

from hvdtrain.backend import xla
from hvdtrain.backend.variables import Gradient, Variable, key_of, stored
from hvdtrain.parallel import bucket_size, buckets, compression, float8, sparse
from hvdtrain.parallel.buckets import Route
from hvdtrain.parallel.collectives import Exchange
from hvdtrain.parallel.gradient_plan import Form
from hvdtrain.parallel.sharding.layout import Bucket
from hvdtrain.parallel.weighting import GradientWeights, Scale, scaled
from hvdtrain.runtime import world


def allreduce(
    grads: list[Gradient],
    forms: list[Form],
    variables: list[Variable],
    weights: GradientWeights,
    *,
    postscale: float,
    as_float16: bool,
    leave_division: bool,
    sharded: Sequence[Bucket] = (),
) -> tuple[list[Gradient], Scale]:
    """The weighted sums, and the factor that makes them averages. That is 1 unless asked to `leave_division`.

    The state of float8 layers gets the maximum instead. Where a bucket of `sharded` is divided evenly, only this rank's
    shards of its dense gradients arrive. Every rank must call, with the same `forms`. What has `Form.NONE` is not sent.
    """
    has_others, shapes = world.current().size > 1, [tuple(variable.shape) for variable in variables]
    dense = {i: grad for i, grad in enumerate(grads) if grad is not None and forms[i] is Form.DENSE}
    largest = {i: dense.pop(i) for i in list(dense) if float8.is_maximum(variables[i])}
    places = {key_of(variables[i]): i for i in dense}
    scattered = [b for b in sharded if b.row_size and not places.keys().isdisjoint(map(key_of, b.variables))]
    members: list[Sequence[int | None]] = [
        [places.pop(key_of(variable), None) for variable in bucket.variables] for bucket in scattered
    ]
    taken = {i for indices in members for i in indices}
    # The backward pass reaches the last layers first, so their buckets leave while it still runs.
    entries = [(i, wire_type(dense[i]), math.prod(shapes[i])) for i in reversed(dense) if i not in taken]
    filled = buckets.fill(entries, bucket_size.chosen() if has_others else 0)
    sums = list(grads)
    with Exchange(f"gradients_{zlib.crc32(repr(shapes).encode()):08x}", overlapped=True) as exchange:
        scale = weights.after(exchange, postscale)
        now, later = (1.0, scale) if leave_division and not largest else (scale, 1.0)
        start = _start_as_float16 if as_float16 and has_others else _start
        messages = [
            _scattering(exchange, b, [None if i is None else dense[i] for i in own])
            for b, own in zip(scattered, members, strict=True)
        ]
        messages += [_summing(exchange, [dense[i] for i in bucket]) for bucket in filled]
        waits = [start(exchange, tensors, route, weights.before, now) for tensors, route in messages]
        for indices, wait in zip([*members, *filled], waits, strict=True):
            for index, total in zip(indices, wait(), strict=True):
                if index is not None:
                    sums[index] = total
        if largest and has_others:
            for i, maximum in zip(largest, float8.maxima(exchange, list(largest.values())), strict=True):
                sums[i] = maximum
        for i, grad in enumerate(grads):
            if isinstance(grad, tf.IndexedSlices) and forms[i] is not Form.NONE:
                own = _weighted_slices(grad, weights.before, now)
                merge = forms[i] is not Form.SPARSE and has_others
                sums[i] = sparse.allgather(exchange, own, merge=merge, by_place=forms[i] is Form.SHARED)
    return sums, later


def _summing(exchange: Exchange, grads: list[tf.Tensor]) -> tuple[list[tf.Tensor], Route]:
    return [tf.cast(grad, wire_type(grad)) for grad in grads], Route(exchange.start_allreduce, buckets.shapes_of(grads))


def _scattering(exchange: Exchange, bucket: Bucket, grads: list[tf.Tensor | None]) -> tuple[list[tf.Tensor], Route]:
    """Zeros keep the places of the variables that have no dense gradient."""
    wire, pairs = wire_type(stored(bucket.variables[0])), zip(grads, bucket.shards, strict=True)
    tensors = [tf.zeros(shard.whole, wire) if grad is None else tf.cast(grad, wire) for grad, shard in pairs]

    def start(joined: tf.Tensor) -> Callable[[], tf.Tensor]:
        wait = exchange.start_reduce_scatter(tf.reshape(joined, [-1, bucket.row_size]))
        return lambda: tf.reshape(wait(), [-1])

    return tensors, Route(start, [shard.shape for shard in bucket.shards])


def _start(
    exchange: Exchange, bucket: list[tf.Tensor], route: Route, before: tf.Tensor | None, after: Scale
) -> Callable[[], list[tf.Tensor]]:
    """Send a bucket as one message. The function that is returned waits for the sums."""
    wait = route.start(_weighted([buckets.join(bucket)], before)[0])
    return lambda: buckets.split(scaled(wait(), after), route.shapes)


def _start_as_float16(
    exchange: Exchange, bucket: list[tf.Tensor], route: Route, before: tf.Tensor | None, after: Scale
) -> Callable[[], list[tf.Tensor]]:
    wait = compression.start_sum_as_float16(exchange, _weighted(bucket, before), route)
    return lambda: [scaled(total, after) for total in wait()]


def wire_type(tensor: tf.Tensor) -> tf.DType:
    # A sum of float16 overflows where its mean would not, and one of bfloat16 rounds to 8 bits at every rank.
    return tf.float32 if tensor.dtype.size < 4 else tensor.dtype


def _weighted(tensors: list[tf.Tensor], factor: tf.Tensor | None) -> list[tf.Tensor]:
    if factor is None:
        return tensors

    def multiplied() -> list[tf.Tensor]:
        # At a factor of zero this selects zeros, so a filler's NaN goes no further.
        return [tf.math.multiply_no_nan(tensor, tf.cast(factor, tensor.dtype)) for tensor in tensors]

    if xla.is_tracing() or world.on_gpu():
        # A branch would make the host wait for the GPU, and XLA fuses the product with what comes before it.
        return multiplied()
    return tf.cond(tf.equal(factor, 1.0), lambda: tensors, multiplied)


def _weighted_slices(grad: tf.IndexedSlices, before: tf.Tensor | None, after: Scale) -> tf.IndexedSlices:
    """Both factors are applied before sending, since a rank has fewer slices than it will receive."""
    if before is not None:
        grad, after = sparse.kept_if(before != 0, grad), tf.cast(before, tf.float64) * tf.cast(after, tf.float64)
    values = tf.cast(grad.values, wire_type(grad.values))
    return tf.IndexedSlices(scaled(values, after), grad.indices, grad.dense_shape)
