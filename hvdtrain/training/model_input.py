"""What a model's own `fit`, `evaluate` or `predict` adds to Keras's. Ours do the same, or say that they do not."""

import inspect
import traceback
from collections.abc import Mapping
from typing import Literal

import keras
import numpy as np

from hvdtrain.data import arrays
from hvdtrain.data.inputs import Input, classify
from hvdtrain.data.preprocessed_feed import Preprocessed
from hvdtrain.data.preprocessor import Preprocessor
from hvdtrain.runtime import differences

Method = Literal["fit", "evaluate", "predict"]


class ModelInput:
    """Classifies data as `method` of the model reads it: that of a KerasHub task passes through its preprocessor."""

    def __init__(self, model: keras.Model, method: Method) -> None:
        report_override(model, method, method)
        self._model = model

    def classify(self, x: object, y: object = None, sample_weight: object = None) -> Input | Preprocessed:
        if not _preprocesses(self._model):
            return classify(x, y, sample_weight)
        return Preprocessed(classify(*map(_as_keras_hub_reads, (x, y, sample_weight))), Preprocessor(self._model))


def report_override(model: keras.Model, method: Method, caller: Method) -> None:
    """Say that our `caller` leaves out the model's own `method`, unless that is what has called it."""
    running = {frame.f_code for frame, _ in traceback.walk_stack(None)}
    for kind in type(model).__mro__:
        if (function := vars(kind).get(method)) is None:
            continue
        if _library_of(kind) == "keras" or (_library_of(kind) == "keras_hub" and "preprocess_samples" in vars(kind)):
            return
        if getattr(inspect.unwrap(function), "__code__", None) in running:
            return
        differences.report(
            f"{kind.__name__} overrides {method}, and hvdtrain.{caller} does not run that code; move it into the "
            f"data, a callback or the model's step, or have the override call hvdtrain.{method} in place of "
            f"super().{method}",
            about=model,
        )
        return


def _library_of(value: object) -> str:
    # KerasHub is never imported here, since it is optional.
    return str(getattr(value, "__module__", "")).partition(".")[0]


def _preprocesses(model: keras.Model) -> bool:
    kinds = type(model).__mro__
    if not any(_library_of(kind) == "keras_hub" and "preprocess_samples" in vars(kind) for kind in kinds):
        return False
    return getattr(model, "preprocessor", None) is not None or _library_of(model.preprocess_samples) != "keras_hub"


def _as_keras_hub_reads(data: object) -> object:
    """To KerasHub a list is always one array, and a column of a table has one axis."""
    if isinstance(data, Mapping):
        return {key: _as_keras_hub_reads(part) for key, part in data.items()}
    if isinstance(data, tuple):
        return tuple(map(_as_keras_hub_reads, data))
    if isinstance(data, list):
        return arrays.stack(data)
    return np.asarray(data) if hasattr(data, "iloc") else data
