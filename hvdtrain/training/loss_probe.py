"""Finding out, by trying a few examples, how the user's own loss terms reduce over a batch.

A term that doubles when every example is given twice is a sum. Any other is taken as a mean. The whole is
then checked: two unequal parts of a batch, rescaled and weighted as ranks are, must give the loss of all of it.
"""

import contextlib
import math
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.parallel import batch_slice
from hvdtrain.parallel.batch_slice import Slice
from hvdtrain.parallel.loss_terms import LossTerms
from hvdtrain.parallel.patching import replaced
from hvdtrain.parallel.replicas import LocalStatistics
from hvdtrain.parallel.step_hooks import step_context
from hvdtrain.runtime import notices
from hvdtrain.training import structures
from hvdtrain.training.batch import Batch

_EXAMPLES = 4


def loss_without_effects(model: Any, data: Any, *, training: bool) -> tf.Tensor:
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    regularised = [(weight, weight) for weight in model.trainable_weights if weight.regularizer]
    with keras.StatelessScope(regularised, collect_losses=True):
        y_pred = model(x, training=training) if model._call_has_training_arg else model(x)
        return model._compute_loss(x=x, y=y, y_pred=y_pred, sample_weight=sample_weight, training=training)


def find_sums(model: Any, terms: LossTerms, batch: Batch, *, training: bool) -> frozenset[int]:
    """The turns of the terms that are sums. Warns if the loss cannot be split over ranks. Not collective."""
    probe = _Probe(model, terms, batch, training)
    try:
        sums = probe.sums()
        exact = probe.splits_exactly(sums)
    except Exception:
        # A custom step may call the model in a way of its own.
        notices.warn_once(
            f"the loss of {model.name} could not be examined; it is taken as a mean over examples", about=model
        )
        return frozenset()
    if not exact:
        notices.warn_once(
            f"the loss of {model.name} is neither a mean nor a sum over examples, so the result depends on the "
            "number of ranks; have it return one value for each example, and leave the reduction to Keras",
            about=model,
        )
    return sums


class _Probe:
    def __init__(self, model: Any, terms: LossTerms, batch: Batch, training: bool) -> None:
        self._model, self._terms, self._batch, self._training = model, terms, batch, training
        self._rows = list(range(min(max(batch.count, 1), _EXAMPLES)))

    def _loss(self, rows: list[int], size: int, mode: contextlib.AbstractContextManager[Any]) -> tuple[float, Any]:
        data = structures.apply(lambda tensor: tf.gather(tensor, rows), self._batch.data)
        batch_slice.assign(tf.constant(Slice(0, 0, len(rows), size, stride=0), tf.int64))
        with step_context(self._terms), mode as collected:
            return float(tf.reduce_mean(loss_without_effects(self._model, data, training=self._training))), collected

    def sums(self) -> frozenset[int]:
        once, twice = (self._loss(rows, len(rows), self._terms.watching())[1] for rows in (self._rows, self._rows * 2))
        pairs = [(float(a), float(b)) for a, b in zip(once, twice, strict=True)]
        sums = [turn for turn, (a, b) in enumerate(pairs) if abs(b - 2 * a) < 0.1 * abs(b - a)]
        if type(self._model).compute_loss is not keras.Model.compute_loss and len(sums) > 1:
            # The last term is then the total, and the sums inside it are rescaled already.
            sums = [turn for turn in sums if turn != len(pairs) - 1]
        return frozenset(sums)

    def splits_exactly(self, sums: frozenset[int]) -> bool:
        size = self._batch.count
        every = list(range(size))
        # Batch norm on a part differs from that on the whole, and has a warning of its own.
        if size < 2 or (self._training and LocalStatistics([self._model]).layers):
            return True
        whole, totals = self._loss(every, size, self._terms.measuring())
        with replaced(self._terms, "sums", sums):
            parts = [
                len(rows) / size * self._loss(rows, size, self._terms.given(iter(totals).__next__))[0]
                for rows in (every[:1], every[1:])
            ]
        halved = any("16" in layer.compute_dtype for layer in self._model._flatten_layers())
        return math.isclose(sum(parts), whole, rel_tol=3e-2 if halved else 1e-4, abs_tol=1e-7) or math.isnan(whole)
