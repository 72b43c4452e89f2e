"""Copying tensors to and from the GPU. Each copy waits for all the work that is queued there."""

import collections
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from hvdtrain.backend import private


def is_needed() -> bool:
    return _gpu() is not None


@functools.cache
def _gpu() -> str | None:
    # TensorFlow is asked, not the world, because a script on `compat` may have hidden its GPUs since `init`.
    return next((device.name for device in tf.config.list_logical_devices("GPU")), None)


def to_device(tensor: tf.Tensor) -> tf.Tensor:
    # TensorFlow places the parts of a ragged or sparse tensor itself, since many of their operations need the CPU.
    if _gpu() is None or tensor.dtype == tf.string or not isinstance(tensor, tf.Tensor):
        return tensor
    with tf.device(_gpu()):
        # `tf.identity` would leave an int32 in host memory.
        return private.copy_to_device(tensor)


@functools.lru_cache(1024)
def constant(*numbers: int) -> tf.Tensor:
    """Numbers that recur, as an int64 vector that is copied to the device once."""
    return to_device(tf.constant(list(map(int, numbers)), tf.int64))


def to_host(values: Sequence[Any]) -> list[Any]:
    """`values` with NumPy's scalars in place of TensorFlow's, by one copy for each dtype."""
    results, by_dtype = list(values), collections.defaultdict(list)
    for index, value in enumerate(values):
        if isinstance(value, tf.Tensor) and value.shape.rank == 0:
            by_dtype[value.dtype].append(index)
    for indices in by_dtype.values():
        for index, number in zip(indices, tf.stack([values[index] for index in indices]).numpy(), strict=True):
            results[index] = number
    return results
