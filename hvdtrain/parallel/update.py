"""Handing the averaged gradients to Keras's optimizer, in the quickest way that the step allows."""

import contextlib
import threading
import warnings
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.backend import private, xla
from hvdtrain.backend.optimizers import parts_of
from hvdtrain.backend.variables import Gradient, Variable, stored
from hvdtrain.parallel import fused_update
from hvdtrain.parallel.weighting import Scale, scaled
from hvdtrain.runtime.scoped import assigned

# The optimizer's own `apply`: gradients, and their variables or None.
Apply = Callable[[list[Gradient], Any], None]


class _Thread(threading.local):
    is_updating = False


_thread = _Thread()


def is_under_way() -> bool:
    """Whether this thread is applying gradients that have been averaged already."""
    return _thread.is_updating


def suits_xla(optimizer: keras.Optimizer, grads: list[Gradient], variables: list[Variable]) -> bool:
    """Whether to compile the update by itself, in a graph that is not compiled."""
    if tf.executing_eagerly() or xla.is_tracing() or fused_update.prefers_kernels(optimizer, variables):
        return False
    if any(isinstance(grad, tf.IndexedSlices) for grad in grads):
        return False
    # A user's optimizer, schedule or constraint may use an operation that XLA lacks.
    parts = list(parts_of(optimizer))
    code = [*parts, *map(private.rate_or_schedule, parts), *(variable.constraint for variable in variables)]
    if not all(piece is None or type(piece).__module__.startswith("keras.") for piece in code):
        return False
    return len({stored(variable).device for variable in [*variables, *optimizer.variables]}) == 1


def with_xla(apply: Apply, sums: list[Gradient], scale: Scale, variables: list[Variable]) -> None:
    """XLA fuses the division with the optimizer's arithmetic."""

    def update(sums: list[Gradient], scale: Scale) -> None:
        _update(apply, sums, scale, variables)

    tf.function(update, jit_compile=True, autograph=False)(sums, scale)


def in_place(
    apply: Apply,
    sums: list[Gradient],
    scale: Scale,
    variables: list[Variable],
    optimizer: keras.Optimizer,
    *,
    may_compile: bool,
) -> None:
    """As part of the code that calls it, whether that is eager, a graph or compiled."""
    with fused_update.kernels(optimizer, may_compile=may_compile):
        _update(apply, sums, scale, variables)


def _update(apply: Apply, sums: list[Gradient], scale: Scale, variables: list[Variable]) -> None:
    means = [
        None if total is None else tf.cast(scaled(total, scale), variable.dtype)
        for total, variable in zip(sums, variables, strict=True)
    ]
    with contextlib.ExitStack() as stack:
        if any(mean is None for mean in means):
            # The planner has warned of missing gradients once. Keras would do so on every rank.
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "Gradients do not exist")
        stack.enter_context(assigned(_thread, is_updating=True))
        apply(means, variables)
