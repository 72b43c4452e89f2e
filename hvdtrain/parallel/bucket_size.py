"""How many bytes of gradients travel as one message.

Small buckets leave sooner during the backward pass, but every message pays the network's latency.
"""

import functools
import math
import statistics
import time

import tensorflow as tf

from hvdtrain.parallel.collectives import Exchange
from hvdtrain.runtime import control, environment, world

_LEAST, _MOST = 4 * 2**20, 64 * 2**20
# Sending a bucket's bytes should take this many times as long as the latency.
_LATENCIES = 4
_MESSAGES = 8
_TRIES = 7


@functools.cache
def asked() -> int | None:
    """The size that the user chose, if any. Every rank must make the first call."""
    return control.broadcast("the choice of a bucket size", environment.bucket_bytes())


def chosen() -> int:
    """Every rank must make the first call. CPUs get a fixed size, which keeps the order of sums, so runs repeat.

    So does a subset of the ranks, which needs `asked` to have been called before.
    """
    is_fixed = not world.on_gpu() or world.current().size == 1 or world.subset()
    return asked() or (_LEAST if is_fixed else _measured_once())


@functools.cache
def _measured_once() -> int:
    return measured()


def measured() -> int:
    """The size that suits this job's network. Every rank must call."""
    with tf.init_scope():
        latency, large = _seconds(4), _seconds(_LEAST)
        # Unlike a control message, this is answered by a rank that waits in `join`.
        with Exchange("bucket_size") as exchange:
            own = size_for(latency, _LEAST / max(large - latency, 1e-9))
            return int(exchange.allreduce_max(tf.constant(own, tf.int64)))


def size_for(latency: float, bytes_per_second: float) -> int:
    """A power of two, so that noise in the measurement seldom changes the program."""
    return min(max(2 ** round(math.log2(_LATENCIES * latency * bytes_per_second)), _LEAST), _MOST)


def _seconds(size: int) -> float:
    """What one more message of `size` bytes costs an exchange."""

    @tf.function(autograph=False)
    def send() -> list[tf.Tensor]:
        with Exchange(f"measure_{size}") as exchange:
            return [wait() for wait in [exchange.start_allreduce(tf.zeros(size // 4)) for _ in range(_MESSAGES)]]

    times = []
    for _ in range(_TRIES):
        started = time.perf_counter()
        send()
        tf.test.experimental.sync_devices()
        times.append(time.perf_counter() - started)
    return statistics.median(times) / _MESSAGES
