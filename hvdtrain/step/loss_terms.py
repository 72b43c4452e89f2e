"""Finding the terms of a loss as a step computes them, and what each one was divided by.

A mean over examples and a regulariser need nothing. A sum, or a mean over something else such as valid tokens, is
rescaled as `parallel.weighting` describes. A loss of Keras's that mixes examples has been given the rows of all ranks
by then, in `whole_batch_losses`.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.backend import composites, graphs, hooks, private
from hvdtrain.parallel import differentiable, step_scope, weighting
from hvdtrain.runtime import differences, world
from hvdtrain.runtime.scoped import assigned
from hvdtrain.step.whole_batch_losses import WholeBatchLosses

Compute = Callable[..., tf.Tensor]

_SELECTING_OPS = ("Where", "Unique", "UniqueV2", "DynamicPartition")


class LossTerms:
    """Sees the terms from Keras's loss objects, and those that the layers of `model` add.

    The terms of one call of `compute_loss` are numbered from 0, in the order in which they are computed.

    Attributes:
        uniform: All examples have the same shape, so a mean over their elements is a mean over examples.
        opaque: Whether a term came from code whose reduction cannot be seen.
        sums: The numbers of the opaque terms that `loss_probe` has found to be sums.
    """

    def __init__(self, model: keras.Model | None = None, *, uniform: bool) -> None:
        self.opaque = False
        self.sums: frozenset[int] = frozenset()
        self._model = model
        self.uniform = uniform
        self._whole_batch = WholeBatchLosses()
        self._loss: keras.Loss | None = None  # the one that is being called
        self._number: int | None = None  # of the next term, and None outside `compute_loss`
        self._sums_found = self._sums_before_call = 0
        # These two are set only while `loss_probe` tries the loss on one rank.
        self._simulate_allreduce: Callable[[tf.Tensor], tf.Tensor] | None = None
        self._collected: list[tf.Tensor] | None = None

    @contextlib.contextmanager
    def rescaled(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if scope := step_scope.current():
                scope.uniform_shapes = self.uniform
            if world.current().size > 1:
                stack.enter_context(self._whole_batch.gathering())
                stack.enter_context(hooks.CALL_LOSS.installed(self._call_loss))
                stack.enter_context(hooks.REDUCE_LOSS.installed(self._reduce))
                if self._model is not None:
                    stack.enter_context(hooks.COMPUTE_LOSS.installed(self._compute_loss, on=self._model))
                    stack.enter_context(hooks.AGGREGATE_ADDED_LOSS.installed(self._added_loss, on=self._model))
            yield

    def _call_loss(self, original: Compute, loss: keras.Loss, /, *args: Any, **kwargs: Any) -> tf.Tensor:
        with assigned(self, _loss=loss, _sums_before_call=self._sums_found):
            return original(loss, *args, **kwargs)

    def _compute_loss(self, original: Compute, /, *args: Any, **kwargs: Any) -> tf.Tensor:
        with assigned(self, _number=0):
            total, is_custom = original(*args, **kwargs), hooks.COMPUTE_LOSS.is_overridden_by(self._model)
            self.opaque |= is_custom or any(map(private.stored_losses, private.layers_of(self._model)))
            return self._opaque_term(total) if is_custom and total.shape.rank == 0 else total

    def _added_loss(self, original: Compute, loss: tf.Tensor) -> tf.Tensor:
        return self._opaque_term(original(loss))

    def _reduce(
        self,
        original: Compute,
        values: tf.Tensor,
        sample_weight: tf.Tensor | None,
        mask: tf.Tensor | None,
        reduction: str,
        dtype: str,
    ) -> tf.Tensor:
        scope = None if step_scope.micro_batching() or step_scope.has_whole_batch() else step_scope.current()
        is_whole = is_spread = False
        if scope and self._whole_batch.has_returned(values):
            # Weights or a mask spread the values of the whole batch over this rank's rows.
            weights = private.apply_mask(sample_weight, mask, "float32", "sum")
            if is_spread := weights is not None and tf.convert_to_tensor(weights).shape.rank != 0:
                values = values * tf.ones_like(weights, values.dtype)
            is_whole = not is_spread
        elif scope and scope.gathered and sample_weight is not None:
            sample_weight = _weights_of(tf.convert_to_tensor(values), tf.convert_to_tensor(sample_weight))
        term = original(values, sample_weight=sample_weight, mask=mask, reduction=reduction, dtype=dtype)
        if scope is None or term.shape.rank != 0:
            return term
        if is_whole:
            return self._term(term)
        values = values if composites.is_composite(values) else tf.convert_to_tensor(values)
        is_custom = _is_custom(self._loss)
        self.opaque |= self._number is not None and is_custom
        if values.shape.rank == 0:
            # If a loss object inside this one made a sum, that is rescaled already.
            return self._term(term) if self._sums_found > self._sums_before_call else self._opaque_term(term)
        if reduction == "sum":
            self._sums_found += 1
            rescaled = self._term(term, is_sum=True)
            if is_spread or rescaled is term:
                return rescaled
            # Every rank has the whole of a sum over gathered rows, so it counts as a mean does.
            return tf.where(step_scope.is_gathered(composites.values_of(values)), term, rescaled)
        by_weight = reduction == "mean_with_sample_weight" and sample_weight is not None
        if self.uniform and mask is None and not is_custom and not by_weight and _has_every_row(values):
            return self._term(term)
        return self._term(term, _divisor(values, sample_weight, mask, reduction))

    def _opaque_term(self, term: tf.Tensor) -> tf.Tensor:
        return self._term(term, is_sum=self._number in self.sums)

    def _term(self, term: tf.Tensor, divisor: tf.Tensor | None = None, *, is_sum: bool = False) -> tf.Tensor:
        """Number a term and rescale it. Without a `divisor`, it is a sum or a mean over examples."""
        in_compute_loss = self._number is not None
        if self._number is not None:
            self._number += 1
        if self._collected is not None:
            if in_compute_loss:
                self._collected.append(term)
            return term
        if self._simulate_allreduce and not in_compute_loss:
            # This loss serves as a metric, and the probe simulates only the divisors within `compute_loss`.
            divisor = None
        if divisor is None:
            return weighting.rescaled_sum(term) if is_sum else term
        if graphs.in_branch_or_loop():
            differences.report(
                "a loss inside tf.cond or tf.while_loop is weighted by examples, as ranks cannot compare "
                "divisors there; compute it outside to get the one-process result"
            )
            return term
        return weighting.rescaled_mean(term, divisor, self._simulate_allreduce or weighting.global_divisor)

    @contextlib.contextmanager
    def collecting_divisors(self) -> Iterator[list[tf.Tensor]]:
        """Collect the divisors that would be summed over the ranks, and make no collective."""
        divisors: list[tf.Tensor] = []

        def collect(own: tf.Tensor) -> tf.Tensor:
            divisors.append(own)
            return own

        with assigned(self, _simulate_allreduce=collect):
            yield divisors

    def with_divisors(self, divisors: list[tf.Tensor]) -> contextlib.AbstractContextManager[None]:
        """Take what `collecting_divisors` gave for a whole batch as the sums over ranks."""
        remaining = iter(divisors)
        return assigned(self, _simulate_allreduce=lambda _: next(remaining))

    @contextlib.contextmanager
    def collecting_terms(self) -> Iterator[list[tf.Tensor]]:
        """Collect the terms of `compute_loss` in order, and rescale none."""
        terms: list[tf.Tensor] = []
        with assigned(self, _collected=terms):
            yield terms


def _is_custom(loss: keras.Loss | None) -> bool:
    """Whether its class, or the function that it wraps, is the user's."""
    code = type(loss), getattr(loss, "fn", type(loss))
    return not all(getattr(part, "__module__", "").startswith("keras.") for part in code)


def _divisor(values: tf.Tensor, sample_weight: tf.Tensor | None, mask: tf.Tensor | None, reduction: str) -> tf.Tensor:
    """What Keras divides the weighted sum of `values` by."""
    elements = tf.cast(tf.size(values, tf.int64), tf.float64)
    if reduction == "mean_with_sample_weight":
        weights = private.apply_mask(sample_weight, mask, "float32", reduction)
        if weights is not None:
            return tf.reduce_sum(tf.cast(weights, tf.float64))
    return elements if mask is None else elements * tf.reduce_mean(tf.cast(mask, tf.float64))


def _weights_of(values: tf.Tensor, own: tf.Tensor) -> tf.Tensor:
    """The examples' weights, gathered too if `values` are those of the gathered batch."""
    if not (values.shape.rank and own.shape.rank) or own.shape[1:].num_elements() != 1:
        return own
    gathered, rows = differentiable.gather(own), tf.shape(values)[0]
    is_whole = tf.cast((rows != tf.shape(own)[0]) & (rows == tf.shape(gathered)[0]), tf.int32)
    # This is no `tf.cond`, because under XLA the two branches could not differ in length.
    return tf.concat([gathered[: rows * is_whole], own[: tf.shape(own)[0] * (1 - is_whole)]], 0)


def _has_every_row(values: tf.Tensor) -> bool:
    """False if the step may have selected some examples, so that their number says nothing of the divisor."""
    if tf.executing_eagerly():
        return False
    return not any(op.type in _SELECTING_OPS for op in values.graph.get_operations())
