"""Batch norm with the statistics of the global batch."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import TypeVar

import keras
import tensorflow as tf

from hvdtrain.backend import hooks, private
from hvdtrain.errors import InputError
from hvdtrain.parallel import differentiable, step_scope
from hvdtrain.parallel.partition import recording
from hvdtrain.parallel.partition.recording import Crossing, OwnRows
from hvdtrain.runtime import control, differences, world

AnyModel = TypeVar("AnyModel")
Moments = tuple[tf.Tensor, tf.Tensor]


def sync_batch_norm(model: AnyModel) -> AnyModel:
    """Make every `BatchNormalization` in `model` take its statistics over all ranks, in place, and return it.

    `fit` and `Loop` do that by default, so this is for other code, and for a job that has `sync_batch_norm=False`.
    Call it before `compile`. Every rank must then make each call of the model in training, and take its gradient.
    Layers keep their class, so the model saves as plain Keras; a loaded or cloned one needs this call again.
    """
    if not isinstance(model, keras.Layer):
        raise InputError(f"a {type(model).__name__} is not a Keras model; pass sync_batch_norm a model or a layer")
    if world.current().size > 1:
        _synchronise(model, itertools.count())
        if isinstance(model, keras.Model):
            model.train_function = None
    return model


def _synchronise(root: keras.Layer, numbers: Iterator[int]) -> None:
    for layer in private.layers_of(root):
        if isinstance(layer, keras.layers.BatchNormalization):
            if not is_always_synchronised(layer):
                hooks.MOMENTS.replace(layer, functools.partial(_global_moments, layer, next(numbers)))
        elif not layer.built or isinstance(layer, keras.Sequential):
            # Such a layer may make batch norm layers when it is built.
            hooks.POST_BUILD.replace(layer, functools.partial(_after_build, layer, numbers))


def _after_build(layer: keras.Layer, numbers: Iterator[int]) -> None:
    hooks.POST_BUILD.call_original(layer)
    _synchronise(layer, numbers)


def is_synchronised(layer: keras.Layer) -> bool:
    """Whether a batch norm layer takes its statistics over all ranks in our steps."""
    return differences.wants_synchronised_batch_norm() or is_always_synchronised(layer)


def is_always_synchronised(layer: keras.Layer) -> bool:
    """Whether the user has asked that of this layer, which then does so in any code."""
    is_batch_norm = isinstance(layer, keras.layers.BatchNormalization)
    return is_batch_norm and (layer.synchronized or hooks.MOMENTS.is_replaced_on(layer))


@tf.autograph.experimental.do_not_convert
def moments(original: Callable[..., Moments], layer: keras.Layer, inputs: tf.Tensor, mask: tf.Tensor | None) -> Moments:
    """Replaces `BatchNormalization._moments`. Keras's own `synchronized=True` knows only of `tf.distribute`."""
    by_default = step_scope.is_active() and is_synchronised(layer)
    if (layer.synchronized or by_default) and (control.has_other_ranks() or recording.is_at_top()):
        return _global_moments(layer, 0, inputs, mask)
    return original(layer, inputs, mask)


def training_layers(model: keras.Layer) -> list[keras.layers.BatchNormalization]:
    """The batch norm layers of `model` that are not frozen."""
    layers = private.layers_of(model)
    return [layer for layer in layers if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable]


@tf.autograph.experimental.do_not_convert
def _global_moments(layer: keras.Layer, number: int, inputs: tf.Tensor, mask: tf.Tensor | None) -> Moments:
    axes, rows = list(private.reduction_axes(layer)), OwnRows(inputs)
    if recording.is_at_top() and 0 in axes:
        own = [None if tensor is None else rows.cross(tensor, Crossing.ROWS_IN) for tensor in (inputs, mask)]
        sums = rows.cross(_power_sums(own[0], own[1], axes), Crossing.SUMMAND_OUT)
    else:
        sums = differentiable.allreduce(_power_sums(inputs, mask, axes), f"moments_{number}_{inputs.shape[layer.axis]}")
    count, first, second = tf.unstack(sums, 3)
    mean = tf.math.divide_no_nan(first, count)
    variance = tf.maximum(tf.math.divide_no_nan(second, count) - tf.square(mean), 0.0)
    return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)


def _power_sums(inputs: tf.Tensor, mask: tf.Tensor | None, axes: list[int]) -> tf.Tensor:
    """For each channel the count, the sum and the sum of squares: float64 of shape (3, channels).

    Raw squares in float32 would lose the variance of values with a large mean. So the sums are taken around this
    rank's mean, and converted to sums around zero in float64.
    """
    if mask is None:
        count = tf.cast(tf.reduce_prod(tf.gather(tf.shape(inputs, tf.int64), axes)), tf.float64)
    else:
        kept = tf.broadcast_to(tf.cast(mask, tf.bool)[..., None], tf.shape(inputs))
        count = tf.reduce_sum(tf.cast(kept, tf.float64), axes)

    def masked(values: tf.Tensor) -> tf.Tensor:
        return values if mask is None else tf.where(kept, values, tf.zeros((), values.dtype))

    sums = tf.reduce_sum(masked(tf.stop_gradient(inputs)), axes, keepdims=True)
    centre = tf.math.divide_no_nan(tf.reshape(sums, [-1]), tf.cast(count, inputs.dtype))
    offsets = masked(inputs - tf.reshape(centre, tf.shape(sums)))
    first, second = (tf.cast(tf.reduce_sum(values, axes), tf.float64) for values in (offsets, tf.square(offsets)))
    centre = tf.cast(centre, tf.float64)
    count *= tf.ones_like(centre)
    return tf.stack([count, first + count * centre, second + centre * (2 * first + count * centre)])
