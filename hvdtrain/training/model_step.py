"""A Keras model's `train_step` or `test_step`, run on this rank's slice of each batch."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.parallel import batch_slice, collectives, keras_hooks
from hvdtrain.parallel.loss_terms import LossTerms
from hvdtrain.parallel.metric_states import MetricStates
from hvdtrain.parallel.patching import replaced
from hvdtrain.runtime import control, world
from hvdtrain.runtime.errors import InputError
from hvdtrain.training import loss_probe
from hvdtrain.training.batch import Batch
from hvdtrain.training.step import Outcome, Step

_CACHE = "_hvdtrain_steps"


class _Cache:
    """Not a dictionary, which Keras would search for things to save."""

    def __init__(self) -> None:
        self.entries: dict[Any, tuple[Any, Any]] = {}


def cached(model: Any, purpose: Any, make: Callable[[], Any]) -> Any:
    """What `make` returned for this model and purpose, for as long as Keras would keep its own trace."""
    entries = vars(model).setdefault(_CACHE, _Cache()).entries
    # `compile` makes a new loss tracker.
    frozen = [layer.name for layer in model._flatten_layers() if not layer.trainable]
    state = getattr(model, "_loss_tracker", None), model.run_eagerly, model.jit_compile, frozen
    if purpose not in entries or entries[purpose][0] != state:
        entries[purpose] = state, make()
    return entries[purpose][1]


def require_compiled(model: Any, action: str) -> None:
    if not getattr(model, "compiled", False):
        raise InputError(f"the model is not compiled; call model.compile(...) before hvdtrain.{action}")


def _refuse_stateful(model: Any) -> None:
    stateful = [layer.name for layer in model._flatten_layers() if getattr(layer, "stateful", False)]
    if stateful and world.current().size > 1:
        raise InputError(f"{stateful[0]} keeps a state for each row of the batch; use one rank, or stateful=False")


class ModelStep:
    """Every rank must call each method."""

    def __init__(self, model: Any, *, training: bool, uniform: bool) -> None:
        name = "train_step" if training else "test_step"
        self._model, self._training, self._method = model, training, getattr(model, name)
        self._terms = LossTerms(model, uniform=uniform)
        _refuse_stateful(model)
        self._prepared = False
        stock = getattr(self._method, "__func__", None) is getattr(keras.Model, name)
        xla, alone = bool(model.jit_compile), world.current().size == 1
        if xla and training and not stock and not alone:
            keras_hooks.warn_if_xla_was_asked(model, "a custom train_step cannot be split around its collectives")
        self._step = Step(
            self._split_around_collectives if xla and stock and not alone else lambda batch: self._method(batch.data),
            metrics=MetricStates(
                lambda: model.metrics, lambda: getattr(model._compile_loss, "metrics", []), stock=stock
            ),
            terms=self._terms,
            eager=model.run_eagerly,
            jit_compile=xla and alone,
        )

    @classmethod
    def of(cls, model: Any, *, training: bool, uniform: bool) -> "ModelStep":
        return cached(model, (training, uniform), lambda: cls(model, training=training, uniform=uniform))

    @property
    def eager(self) -> bool:
        return self._step.eager

    @property
    def optimizers(self) -> list[Any]:
        return self._step.optimizers

    def __call__(self, batch: Batch) -> Outcome:
        return self._step(batch)

    def prepare(self, batch: Batch) -> None:
        """Build the model, and find out how its loss reduces. No variable changes."""
        if self._prepared:
            return
        if not self.eager:
            self._step.trace(batch)
        elif not self._model.built and type(self._model).call is not keras.Model.call:
            self._model(keras.utils.unpack_x_y_sample_weight(batch.data)[0])
        unseen = self.eager and self._model.built and self._model._compile_loss is not None
        if world.current().size > 1 and (self._terms.opaque or unseen):
            self._terms.sums = control.share(
                "the first step",
                loss_probe.find_sums(self._model, self._terms, batch, training=self._training),
            )
            if self._terms.sums and not self.eager:
                self._step.forget_traces()
                self._step.trace(batch)
        self._prepared = True

    def _split_around_collectives(self, batch: Batch) -> Any:
        """The stock step as XLA programs: the divisors if any are needed, both passes, then the update."""
        notes = batch_slice.notes()
        asked: list[int] = []
        updates: list[tuple[Any, list[Any]]] = []

        def passes(totals: tf.Tensor) -> Any:
            def next_total() -> tf.Tensor:
                asked.append(len(asked))
                return totals[asked[-1]]

            asked.clear()
            updates.clear()
            with self._terms.given(next_total), replaced(notes, "postponed", updates):
                logs = self._method(batch.data)
            return logs, [grads for _, grads in updates]

        compiled = tf.function(passes, jit_compile=True, autograph=False)
        compiled = compiled.get_concrete_function(tf.TensorSpec([None], tf.float64))
        logs, gradients = compiled(self._divisor_totals(batch) if asked else tf.zeros([0], tf.float64))
        for (apply, _), grads in zip(updates, gradients, strict=True):
            apply(grads)
        return logs

    def _divisor_totals(self, batch: Batch) -> tf.Tensor:
        def divisors() -> tf.Tensor:
            # Masks seldom depend on weights, so XLA drops nearly all of this forward pass.
            with self._terms.measuring() as found:
                loss_probe.loss_without_effects(self._model, batch.data, training=self._training)
            return tf.stack(found)

        own = tf.function(divisors, jit_compile=True, autograph=False)()
        # The real pass must draw the same random numbers.
        batch_slice.assign(tf.stack(batch._slice))
        return collectives.total(own, "divisor")
