"""Summing gradients in half precision, without its narrow range."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from hvdtrain.parallel import buckets
from hvdtrain.parallel.buckets import Route
from hvdtrain.parallel.collectives import Exchange
from hvdtrain.runtime import world

_LARGEST_SUM = 2.0**15


def start_sum_as_float16(
    exchange: Exchange, tensors: Sequence[tf.Tensor], route: Route | None = None
) -> Callable[[], list[tf.Tensor]]:
    """Sum over ranks, each tensor scaled so that its largest entry anywhere nearly fills float16.

    A bare cast would turn a scaled loss's gradients into infinities, and small ones into zeros.
    """
    own = tf.stack([tf.reduce_max(tf.abs(tensor)) for tensor in tensors])
    # A NaN does not survive MPI's maximum, and need not: it reaches every rank through the sum.
    largest = exchange.allreduce_max(tf.where(tf.math.is_finite(own), own, tf.zeros_like(own)))
    units = tf.unstack(tf.maximum(largest * (world.current().size / _LARGEST_SUM), 1e-36))
    halves = [tf.cast(tensor / unit, tf.float16) for tensor, unit in zip(tensors, units, strict=True)]
    start, shapes = route or Route(exchange.start_allreduce, buckets.shapes_of(tensors))
    pending = start(buckets.join(halves))

    def wait() -> list[tf.Tensor]:
        sums = buckets.split(pending(), shapes)
        return [tf.cast(total, unit.dtype) * unit for total, unit in zip(sums, units, strict=True)]

    return wait
