"""Keras's float8 training, whose "gradients" for a scale and an amax history are the new values of those variables.

Each rank finds the largest magnitude in its own slice, so the ranks take the maximum of these, and not the average.
The magnitudes in the backward pass must also be those of one process, since they are recorded and rounded to 8 bits.
"""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.backend import hooks
from hvdtrain.backend.attachments import Attachment
from hvdtrain.backend.variables import Variable
from hvdtrain.parallel import batch_slice, buckets, step_scope
from hvdtrain.parallel.collectives import Exchange
from hvdtrain.runtime import differences


@dataclass
class _Seen:
    has_layer: bool = False
    # By the id of an optimizer: whether a float8 layer had run when it first weighted a loss.
    at_weighting: dict[int, bool] = field(default_factory=dict)


# Of a step's scope.
_SEEN = Attachment[_Seen]("float8")


def is_maximum(variable: Variable) -> bool:
    """Whether the ranks' gradients for it are combined by their maximum."""
    is_overwritten = getattr(variable, "overwrite_with_gradient", False)
    return bool(is_overwritten and ("amax" in variable.name or variable.name.endswith("scale")))


def watched() -> contextlib.AbstractContextManager[None]:
    """Notice the float8 layers that the step calls."""
    return hooks.QUANTIZED_CALL.installed(_call)


@tf.autograph.experimental.do_not_convert
def _call(original: Callable[..., Any], layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
    if (scope := step_scope.current()) and layer.quantization_mode == "float8":
        _SEEN.get_or_make(scope, _Seen).has_layer = True
        if step_scope.micro_batching() and layer.trainable:
            differences.report(
                "micro-batches add up the scales and amax histories of float8 layers, so the result depends on "
                "micro_batch_size; leave it out, and give the optimizer gradient_accumulation_steps"
            )
        if tf.executing_eagerly():
            with hooks.CUSTOM_GRADIENT.installed(_with_values):
                return original(layer, *args, **kwargs)
    return original(layer, *args, **kwargs)


def _with_values(original: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """Keras passes variables as arguments. Eagerly, TensorFlow would ask for the gradient of each a second time."""
    return lambda *args: original(function)(*map(tf.convert_to_tensor, args))


def rounds_gradients(optimizer: keras.Optimizer | None) -> bool:
    """Whether the loss that `optimizer` weights has come through a float8 layer. The answer holds for the step."""
    if (scope := step_scope.current()) is None:
        return False
    seen = _SEEN.get_or_make(scope, _Seen)
    return seen.at_weighting.setdefault(id(optimizer), seen.has_layer)


def maxima(exchange: Exchange, values: list[tf.Tensor]) -> list[tf.Tensor]:
    """The maximum of each over the ranks that have examples, in one message. Every rank must call."""
    own = buckets.join([tf.cast(value, tf.float32) for value in values])
    if scope := step_scope.current():
        own = tf.where(batch_slice.has_examples(), own, tf.float32.min)
        seen = _SEEN.get_or_make(scope, _Seen)
        if seen.has_layer and not any(seen.at_weighting.values()):
            step_scope.differs_on_slices(
                "float8 layers round the gradients of this rank's loss, which has not been weighted, so the result "
                "depends on the number of ranks; take the gradient of optimizer.scale_loss(loss)"
            )
    return buckets.split(exchange.allreduce_max(own), buckets.shapes_of(values))
