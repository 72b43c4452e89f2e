"""Finding out, by trying a few examples, how the user's own loss terms reduce over a batch.

A term that doubles when every example is given twice is a sum. Any other is taken as a mean, and the self-check tells
if that is wrong. Gathered rows and batch statistics would come from other ranks, and are replayed from the first try.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, SupportsFloat

import keras
import tensorflow as tf

from hvdtrain.backend import hooks, private, structures
from hvdtrain.parallel import batch_norm, weighting
from hvdtrain.parallel.batch import Batch
from hvdtrain.parallel.batch_slice import Slice
from hvdtrain.runtime import differences
from hvdtrain.step import micro_batches, single_example
from hvdtrain.step.loss_terms import LossTerms
from hvdtrain.step.step_hooks import step_context

_EXAMPLES = 4


def _call(model: keras.Model, x: Any, *, training: bool) -> Any:
    with single_example.convolving(in_3d=tf.executing_eagerly()):
        return model(x, training=training) if private.takes_training(model) else model(x)


def _loss_without_effects(model: keras.Model, data: Any, *, training: bool) -> tf.Tensor:
    x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(data)
    regularised = [(weight, weight) for weight in model.trainable_weights if weight.regularizer]
    with keras.StatelessScope(regularised, collect_losses=True):
        y_pred = _call(model, x, training=training)
        return private.compute_loss(model, x=x, y=y, y_pred=y_pred, sample_weight=sample_weight, training=training)


def find_sums(model: keras.Model, terms: LossTerms, batch: Batch, *, training: bool) -> frozenset[int]:
    """The numbers of the terms that are sums. Not collective."""
    rows, sent = list(range(min(max(batch.count, 1), _EXAMPLES))), list[tf.Tensor]()

    def collected(rows: list[int], simulate_collective: Callable[[tf.Tensor], tf.Tensor]) -> list[tf.Tensor]:
        data = _begin(batch, rows, len(rows))
        with step_context(terms) as scope, terms.collecting_terms() as found:
            scope.simulate_collective = simulate_collective
            _loss_without_effects(model, data, training=training)
        return found

    def record(own: tf.Tensor) -> tf.Tensor:
        sent.append(own)
        return own

    try:
        once = collected(rows, record)
        sums = _doubled(once, collected(rows * 2, lambda _: sent.pop(0)))
    except Exception:
        # A custom step may call the model in a way of its own.
        return frozenset()
    if hooks.COMPUTE_LOSS.is_overridden_by(model) and len(sums) > 1:
        # The last term is then the total, and the sums inside it are rescaled already.
        sums = [number for number in sums if number != len(once) - 1]
    return frozenset(sums)


def find_added_sums(model: keras.Model, batch: Batch) -> frozenset[int]:
    """Which of the model's added losses are sums. Warns of one that micro-batches cannot add up. Not collective."""
    every = list(range(min(max(batch.count, 1), _EXAMPLES)))

    def added(rows: list[int]) -> list[float]:
        with step_context(None) as scope, keras.StatelessScope(collect_losses=True):
            scope.simulate_collective = tf.identity
            _call(model, keras.utils.unpack_x_y_sample_weight(_begin(batch, rows, len(rows)))[0], training=True)
            return list(map(float, micro_batches.added_losses(model)))

    whole = added(every)
    sums = _doubled(whole, added(every * 2)) if whole else []
    if whole and every[1:] and not batch_norm.training_layers(model):
        for number, (one, first, rest) in enumerate(zip(whole, added(every[:1]), added(every[1:]), strict=True)):
            parts = first + rest if number in sums else (first + rest * len(every[1:])) / len(every)
            if not _agree(model, parts, one):
                differences.report(
                    f"a loss that {model.name} adds is neither a mean nor a sum over examples, so the result depends "
                    "on micro_batch_size; make it an output of the model, with a loss of its own",
                    about=model,
                )
    return frozenset(sums)


def _begin(batch: Batch, rows: list[int], size: int) -> Any:
    """Begin a step on `rows`, as a slice of a batch of `size`. All of them draw the same random numbers."""
    weighting.begin_step(Slice(*tf.constant(Slice(0, 0, len(rows), size, stride=0), tf.int64)))
    return structures.to_tensors(structures.take(batch.data, rows), cast_floats=False)


def _doubled(once: Sequence[SupportsFloat], twice: Sequence[SupportsFloat]) -> list[int]:
    """The numbers of the terms that have doubled."""
    pairs = [(float(a), float(b)) for a, b in zip(once, twice, strict=True)]
    return [number for number, (a, b) in enumerate(pairs) if abs(b - 2 * a) < 0.1 * abs(b - a)]


def _agree(model: keras.Model, parts: float, whole: float) -> bool:
    is_16_bit = any("16" in layer.compute_dtype for layer in private.layers_of(model))
    return math.isclose(parts, whole, rel_tol=3e-2 if is_16_bit else 1e-4, abs_tol=1e-7) or math.isnan(whole)
