"""Agreeing on which gradients exist, and in what form they travel."""

import enum
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from hvdtrain.parallel.variables import name_of
from hvdtrain.runtime import control, notices
from hvdtrain.runtime.errors import InputError


class Form(enum.IntEnum):
    """Where ranks differ, the greatest serves them all."""

    NONE = 0
    SPARSE = 1
    DENSE = 2


def _form(gradient: Any) -> Form:
    if gradient is None:
        return Form.NONE
    return Form.SPARSE if isinstance(gradient, tf.IndexedSlices) else Form.DENSE


class Planner:
    """The agreements of one optimizer."""

    def __init__(self) -> None:
        self._traced: dict[tuple[int, ...], list[Form]] = {}

    def conform(self, gradients: Sequence[Any], variables: Sequence[Any], key: tuple[int, ...]) -> list[Any]:
        """Gradients that have the same form on every rank. `key` identifies the list of variables.

        Eager calls agree every time. Graphs agree once, since ranks may retrace at different moments.
        """
        own = [_form(gradient) for gradient in gradients]
        if tf.executing_eagerly():
            plan = _agree(own, variables, self)
        elif key in self._traced:
            plan = self._traced[key]
        else:
            plan = self._traced[key] = _agree(own, variables, self)
        return [_convert(*entry) for entry in zip(gradients, variables, plan, strict=True)]


def _agree(own: list[Form], variables: Sequence[Any], planner: Planner) -> list[Form]:
    everyone = control.collect("an optimizer's apply", bytes(own))
    if len({len(forms) for forms in everyone}) > 1:
        raise InputError(
            f"the ranks apply gradients to {[len(forms) for forms in everyone]} variables; "
            "pass the same variables on every rank, with None for a gradient that is missing"
        )
    plan = [Form(max(forms)) for forms in zip(*everyone, strict=True)]
    if dead := [name_of(v) for v, form in zip(variables, plan, strict=True) if form is Form.NONE]:
        notices.warn_once(
            f"no rank has a gradient for {', '.join(dead)}, which will not be trained; "
            "if that is intended, set trainable=False",
            about=planner,
        )
    return plan


def _convert(gradient: Any, variable: Any, form: Form) -> Any:
    if form is Form.NONE:
        if gradient is not None:
            raise InputError(
                f"{name_of(variable)} had no gradient on any rank when this optimizer was first traced, and has "
                "one now; pass only the variables that each function trains, or zeros in place of None"
            )
        return None
    shape = tuple(variable.shape)
    if form is Form.DENSE:
        return tf.zeros(shape, variable.dtype) if gradient is None else tf.convert_to_tensor(gradient)
    if isinstance(gradient, tf.IndexedSlices):
        values, rows = gradient.values, tf.cast(gradient.indices, tf.int64)
    else:
        values = tf.zeros((0, *shape[1:]), variable.dtype) if gradient is None else gradient
        rows = tf.range(tf.shape(values, tf.int64)[0])
    return tf.IndexedSlices(values, rows, tf.constant(shape, tf.int64))
