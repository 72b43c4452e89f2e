"""A function of one batch, traced once for batches of any length and run in step with the other ranks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.autograph.core import ag_ctx

from hvdtrain.parallel import batch_slice, single_example, step_hooks
from hvdtrain.parallel.batch_slice import Slice, StepNotes
from hvdtrain.parallel.loss_terms import LossTerms
from hvdtrain.parallel.metric_states import Logs, MetricStates
from hvdtrain.runtime import world
from hvdtrain.training import structures
from hvdtrain.training.batch import Batch

_SLICE = len(Slice._fields)
_NUMBERS = tf.TensorSpec([_SLICE + 4], tf.int64)


class Outcome(NamedTuple):
    """What a step returned, over all ranks: for this batch alone, and with metrics as they now stand."""

    this_step: Logs
    running: Logs


class Step:
    """Runs `function(batch)`. With `metrics`, it returns an `Outcome` and every rank must call.

    Attributes:
        optimizers: Those that the function has been seen to apply.
    """

    def __init__(
        self,
        function: Callable[[Batch], Any],
        *,
        metrics: MetricStates | None = None,
        terms: LossTerms | None = None,
        eager: bool = False,
        autograph: bool = False,
        jit_compile: bool = False,
    ) -> None:
        self._function = function
        self._states = metrics
        self._terms = terms
        self._eager = eager
        self._autograph = autograph
        self._jit_compile = jit_compile
        self._notes = StepNotes()
        self._is_single = False  # whether the rank has one row
        self._convolves = False  # whether one row needs a trace of its own
        self.optimizers: list[Any] = []
        self._traces: dict[str, tuple[list[tf.TensorSpec], Callable[..., Any]]] = {}

    @property
    def eager(self) -> bool:
        return self._eager or tf.config.functions_run_eagerly()

    def __call__(self, batch: Batch, turn: int = 0) -> Any:
        """`turn` counts the steps already taken on this batch."""
        numbers = tf.constant([*batch._slice, batch.step, batch.epoch, batch.ends_epoch, turn], tf.int64)
        tensors = structures.leaves(batch.data)
        if self.eager:
            self._is_single = batch.count <= 1
            return self._surround(lambda *args: self._compute(batch.data, *args), tensors, numbers)
        return self.trace(batch)(tensors, numbers)

    def forget_traces(self) -> None:
        self._traces.clear()

    def trace(self, batch: Batch) -> Callable[..., Any]:
        """The graph for batches like this one. Tracing builds the variables, and changes none."""
        tensors = structures.leaves(batch.data)
        kinds = structures.apply(lambda tensor: f"{tensor.dtype.name}:{tensor.shape.rank}", batch.data)
        self._is_single = batch.count <= 1
        specs, graph = self._traces.get(self._key(kinds), ([], None))
        if graph and all(spec.is_compatible_with(t) for spec, t in zip(specs, tensors, strict=True)):
            return graph
        wanted = [tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype) for tensor in tensors]
        if specs:
            # An axis that has changed once is left open, which bounds the number of traces.
            wanted = [new.most_specific_common_supertype([old]) for new, old in zip(wanted, specs, strict=True)]
        graph = self._trace(kinds, wanted)
        if self._notes.trace_again:
            graph = self._trace(kinds, wanted)
        self._traces[self._key(kinds)] = wanted, graph
        return graph

    def _key(self, kinds: Any) -> str:
        return repr((kinds, self._is_single and self._convolves))

    def _trace(self, structure: Any, specs: list[tf.TensorSpec]) -> Callable[..., Any]:
        def compute(tensors: list[tf.Tensor], numbers: tf.Tensor) -> Any:
            # TensorFlow's own random operations cannot be keyed, but need not repeat on every rank.
            tf.compat.v1.get_default_graph().seed = world.current().seed + world.current().rank
            return self._compute(structure, tensors, numbers)

        # Traced first and apart, because what surrounds it must know every metric that it builds.
        inner = tf.function(compute, autograph=False, jit_compile=self._jit_compile)
        inner = inner.get_concrete_function(specs, _NUMBERS)
        step_hooks.warn_of_local_operations(inner.graph)
        outer = tf.function(lambda *args: self._surround(inner, *args), autograph=False)
        return outer.get_concrete_function(specs, _NUMBERS)

    def _compute(self, structure: Any, tensors: list[tf.Tensor], numbers: tf.Tensor) -> Any:
        remaining = iter(tensors)
        flat = [None if leaf is None else next(remaining) for leaf in tf.nest.flatten(structure)]
        *where, step, epoch, ends_epoch, _ = tf.unstack(numbers)
        batch = Batch(tf.nest.pack_sequence_as(structure, flat), step, epoch, ends_epoch > 0, Slice(*where))
        function = self._function
        if self._autograph and not tf.executing_eagerly():
            function = tf.__internal__.autograph.tf_convert(function, ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED))
        convolving = single_example.convolving(lambda: setattr(self, "_convolves", True), in_3d=self._is_single)
        with step_hooks.step_context(self._terms) as self._notes, convolving:
            result = self._states.observe(lambda: function(batch)) if self._states else function(batch)
        self.optimizers = list({id(o): o for o in self.optimizers + self._notes.optimizers}.values())
        return result

    def _surround(self, compute: Callable[..., Any], tensors: list[tf.Tensor], numbers: tf.Tensor) -> Any:
        batch_slice.assign(numbers[:_SLICE], numbers[-1])
        if self._states is None:
            return compute(tensors, numbers)
        earlier = self._states.set_aside()
        return Outcome(*self._states.merge(earlier, compute(tensors, numbers)))
