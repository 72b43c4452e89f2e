"""A Keras model's `train_step` or `test_step`, run on this rank's slice of each batch."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import keras
import tensorflow as tf

from hvdtrain.backend import hooks, private, structures
from hvdtrain.backend.attachments import Attachment
from hvdtrain.errors import InputError
from hvdtrain.parallel import batch_norm, keras_hooks, recurrent_state
from hvdtrain.parallel.batch import Batch
from hvdtrain.runtime import control, world
from hvdtrain.step import loss_probe
from hvdtrain.step.loss_terms import LossTerms
from hvdtrain.step.metric_states import MetricStates
from hvdtrain.step.micro_batches import MicroBatched
from hvdtrain.step.self_check import SelfCheck
from hvdtrain.step.traced import Outcome, Step

T = TypeVar("T")

# Of a model, by purpose: the model's state when a step was made, and that step.
_STEPS = Attachment[dict[Hashable, tuple[object, Any]]]("steps")


def cached(model: keras.Model, purpose: Hashable, make: Callable[[], T]) -> T:
    """What `make` returned for this model and purpose, for as long as Keras would keep its own trace."""
    entries, layers = _STEPS.get_or_make(model, dict), private.layers_of(model)
    frozen = [layer.name for layer in layers if not layer.trainable]
    synchronised = sum(map(batch_norm.is_synchronised, layers))
    # Each call of `compile` makes a new loss tracker.
    state = private.loss_tracker(model, None), model.run_eagerly, model.jit_compile, frozen, synchronised
    if purpose not in entries or entries[purpose][0] != state:
        entries[purpose] = state, make()
    return entries[purpose][1]


def forget(model: keras.Model) -> None:
    """Drop the model's steps, so that the next ones are traced anew. Every rank must call."""
    _STEPS.set(model, {})


def require_compiled(model: keras.Model, action: str) -> None:
    if not getattr(model, "compiled", False):
        raise InputError(f"the model is not compiled; call model.compile(...) before hvdtrain.{action}")


class ModelStep:
    """Every rank must call each method."""

    def __init__(self, model: keras.Model, *, training: bool, uniform: bool, micro_batch_size: int | None) -> None:
        name = "train_step" if training else "test_step"
        self._model, self._training, self._method = model, training, getattr(model, name)
        self._terms = LossTerms(model, uniform=uniform)
        self._prepared = self._adds_losses = False
        self._micro_batch_size, self._added_sums = micro_batch_size, frozenset[int]()
        stock = getattr(self._method, "__func__", None) is getattr(keras.Model, name)
        function = functools.partial(self._in_micro_batches, micro_batch_size) if micro_batch_size else self._whole
        self._step = Step(
            function,
            listed=[model],
            metrics=MetricStates(
                lambda: model.metrics, lambda: getattr(private.compiled_loss(model), "metrics", []), stock=stock
            ),
            terms=self._terms,
            eager=model.run_eagerly,
            jit_compile=bool(model.jit_compile),
            request=keras_hooks.xla_request(model),
        )
        # A fault of the model or its loss shows in training and in validation, until the model is compiled again.
        self._check = SelfCheck(self._step, f"the {name} of {model.name}", private.loss_tracker(model, None))

    @classmethod
    def of(
        cls, model: keras.Model, *, training: bool, uniform: bool, micro_batch_size: int | None = None
    ) -> "ModelStep":
        make = functools.partial(cls, model, training=training, uniform=uniform, micro_batch_size=micro_batch_size)
        return cached(model, (training, uniform, micro_batch_size), make)

    @property
    def eager(self) -> bool:
        return self._step.eager

    @property
    def optimizers(self) -> list[keras.Optimizer]:
        return self._step.optimizers

    def several(self, batches: list[Batch]) -> list[Outcome]:
        # Ranks whose shapes differ cut the batches into other runs, so the check must come before the cut.
        with self._check.before(batches[0]):
            return self._step.several(batches)

    def build_eagerly(self, batch: Batch) -> None:
        """An eager step creates its variables only when it runs. The caller must overwrite this step's update."""
        self._step(batch)

    def prepare(self, batch: Batch) -> None:
        """Build the model, and find out how its loss reduces. No variable changes."""
        if self._prepared:
            return
        recurrent_state.prepare(self._model, batch, in_micro_batches=bool(self._micro_batch_size))
        sample, callable_model = batch, type(self._model).call is not keras.Model.call
        if size := self._micro_batch_size:
            part = batch._slice._replace(examples=min(batch.count, size))
            sample = dataclasses.replace(batch, data=structures.rows(batch.data, 0, size), _slice=part)
        if not self.eager:
            self._step.trace(batch)
        elif not self._model.built and callable_model:
            self._model(keras.utils.unpack_x_y_sample_weight(sample.data)[0])
        if size and callable_model and (self.eager or self._adds_losses):
            self._added_sums = control.broadcast("the first step", loss_probe.find_added_sums(self._model, sample))
        # An eager step has not run yet, so nothing is known of its terms.
        unseen = self.eager and self._model.built and private.compiled_loss(self._model) is not None
        if world.current().size > 1 and (self._terms.opaque or unseen):
            self._terms.sums = control.broadcast(
                "the first step",
                loss_probe.find_sums(self._model, self._terms, sample, training=self._training),
            )
        if (self._terms.sums or self._added_sums) and not self.eager:
            self._step.forget_traces()
            self._step.trace(batch)
        self._prepared = True

    def _whole(self, batch: Batch) -> object:
        return self._method(batch.data)

    def _in_micro_batches(self, size: int, batch: Batch) -> object:
        """The step as it is, with each call of the model made piece by piece."""
        calls = []

        @tf.autograph.experimental.do_not_convert
        def call(original: Callable[..., object], layer: keras.Layer, /, *args: Any, **kwargs: Any) -> object:
            if layer is not self._model:
                return original(layer, *args, **kwargs)
            calls.append(layer)
            outputs = MicroBatched(layer, size, functools.partial(original, layer), self._added_sums)(*args, **kwargs)
            self._adds_losses |= bool(private.stored_losses(layer))
            return outputs

        with hooks.CALL_MODEL.installed(call, on=type(self._model)):
            logs = self._method(batch.data)
        if self._training and not calls and not isinstance(self._method, tf.types.experimental.PolymorphicFunction):
            raise InputError(
                "micro_batch_size splits the calls of the model itself, and this train_step makes none; "
                "leave it out, and call each network through hvdtrain.micro_batched"
            )
        return logs
