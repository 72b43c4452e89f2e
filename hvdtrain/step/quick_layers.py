"""Faster kernels for two Keras layers, which compute the same values, for the length of a step."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.layers import BatchNormalization

from hvdtrain.backend import hooks, xla
from hvdtrain.parallel import batch_norm
from hvdtrain.parallel.partition import recording
from hvdtrain.parallel.partition.recording import Crossing, OwnRows
from hvdtrain.runtime import world

Original = Callable[..., tf.Tensor]


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    with hooks.TAKE.installed(_take), hooks.CALL_BATCH_NORM.installed(_normalize):
        yield


@tf.autograph.experimental.do_not_convert
def _take(original: Original, x: Any, indices: Any, axis: int | None = None) -> tf.Tensor:
    """Keras reads an embedding's table and then gathers. After a sparse update, each such read copies all of it."""
    is_table = isinstance(x, keras.Variable) and axis == 0 and isinstance(indices, tf.Tensor)
    # The value is a tensor where Keras has cast it or a scope has replaced it.
    if not (is_table and indices.dtype in (tf.int32, tf.int64) and isinstance(table := x.value, tf.Variable)):
        return original(x, indices, axis)
    return tf.gather(table, tf.where(indices < 0, indices + x.shape[0], indices))


def _normalize(
    original: Original,
    layer: BatchNormalization,
    inputs: tf.Tensor,
    training: bool | None = None,
    mask: tf.Tensor | None = None,
) -> tf.Tensor:
    if training and layer.trainable and recording.is_at_top() and not batch_norm.is_synchronised(layer):
        rows = OwnRows(inputs)
        inputs, mask = (None if tensor is None else rows.cross(tensor, Crossing.ROWS_IN) for tensor in (inputs, mask))
        return rows.cross(_by_one_kernel(original, layer, inputs, training, mask), Crossing.ROWS_OUT)
    return _by_one_kernel(original, layer, inputs, training, mask)


def _by_one_kernel(
    original: Original, layer: BatchNormalization, inputs: tf.Tensor, training: bool | None, mask: tf.Tensor | None
) -> tf.Tensor:
    """Keras trains batch norm by a dozen passes over the images. TensorFlow has one kernel for it."""
    if not (training is True and mask is None and _is_fusable(layer, inputs)):
        return original(layer, inputs, training, mask)
    channels = layer.moving_mean.shape
    outputs, mean, unbiased, *_ = tf.raw_ops.FusedBatchNormV3(
        x=inputs,
        scale=layer.gamma.value if layer.scale else tf.ones(channels),
        offset=layer.beta.value if layer.center else tf.zeros(channels),
        mean=tf.zeros(0),
        variance=tf.zeros(0),
        epsilon=layer.epsilon,
    )
    count = tf.cast(tf.reduce_prod(tf.shape(inputs)[:-1]), tf.float32)
    for moving, now in ((layer.moving_mean, mean), (layer.moving_variance, unbiased * (count - 1) / count)):
        moving.assign(moving * layer.momentum + now * (1.0 - layer.momentum))
    return outputs


def _is_fusable(layer: BatchNormalization, inputs: tf.Tensor) -> bool:
    crosses_ranks = batch_norm.is_synchronised(layer) and (world.current().size > 1 or recording.is_at_top())
    is_stock = type(layer) is BatchNormalization and not (layer.renorm or crosses_ranks)
    is_float32 = layer.compute_dtype == layer.variable_dtype == "float32" and inputs.dtype == tf.float32
    is_images = isinstance(inputs, tf.Tensor) and inputs.shape.rank == 4 and layer.axis in (-1, 3)
    is_cpu_graph = not (world.on_gpu() or xla.is_tracing())
    return bool(layer.trainable and is_stock and is_float32 and is_images and is_cpu_graph)
