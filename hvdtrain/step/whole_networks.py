"""Keras's own networks, which are known to treat each example by itself, for steps that have no graph to tell."""

import keras
import tensorflow as tf

from hvdtrain.backend import private

# The layers of Keras's that look at other rows, run code of the user's, or add a loss.
_OTHERS = (
    *(
        "ActivityRegularization",
        "AugMix",
        "CutMix",
        "Equalization",
        "FlaxLayer",
        "JaxLayer",
        "Lambda",
        "MelSpectrogram",
    ),
    *("MixUp", "Mosaic", "RandAugment", "TFSMLayer", "TorchModuleWrapper"),
)
# Those among the operations of a functional model that cannot touch axis 0.
_OPERATIONS = (
    "Add",
    "Cast",
    "Equal",
    "Greater",
    "Less",
    "LogicalAnd",
    "LogicalOr",
    "Multiply",
    "Negative",
    "NotEqual",
    "Subtract",
    "TrueDivide",
)


def _is_keras(code: object) -> bool:
    return str(getattr(code, "__module__", "")).partition(".")[0] in ("keras", "keras_hub")


def _may_work_along_batch(layer: keras.Layer) -> bool:
    axes = tf.nest.flatten([getattr(layer, "axis", None), getattr(layer, "axes", None)])
    if not (axes := [axis for axis in axes if isinstance(axis, int)]):
        return False
    try:
        rank = min(len(tensor.shape) for tensor in keras.tree.flatten(layer.input))
    except (AttributeError, ValueError):
        # It is not part of a functional model, so only the last axis is taken to be another.
        rank = 2
    return any(axis == 0 or axis <= -rank for axis in axes)


def treats_examples_apart(network: keras.Layer) -> bool:
    """False wherever that is not known."""
    for layer in private.layers_of(network):
        functions = [type(layer).call, *filter(callable, [getattr(layer, "activation", None)])]
        if type(layer).__name__ in _OTHERS or layer.activity_regularizer or not all(map(_is_keras, functions)):
            return False
        # Without a length, it pads to the longest text that it is given.
        if (
            isinstance(layer, keras.layers.TextVectorization)
            and layer.get_config()["output_sequence_length"] is None
            and layer.get_config()["output_mode"] == "int"
        ):
            return False
        if _may_work_along_batch(layer):
            return False
        operations = getattr(layer, "operations", ()) if isinstance(layer, keras.Function) else ()
        if not all(isinstance(one, keras.Layer) or type(one).__name__ in _OPERATIONS for one in operations):
            return False
    return True


def has_stock_step(model: keras.Model, name: str) -> bool:
    """Whether all code of the step with this `name` is Keras's, but for the metrics."""
    methods = [getattr(model, method) for method in (name, "compute_loss", "compute_metrics")]
    losses = [] if name == "predict_step" else tf.nest.flatten(model.loss)
    functions = [getattr(loss, "fn", loss) for loss in losses if loss is not None and not isinstance(loss, str)]
    return all(map(_is_keras, [*methods, *functions])) and treats_examples_apart(model)
