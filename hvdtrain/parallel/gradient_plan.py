"""Agreeing on which gradients exist, and in what form they travel."""

import enum
import zlib
from collections.abc import Callable, Sequence

import tensorflow as tf

from hvdtrain.backend.variables import Gradient, Variable, key_of, name_of
from hvdtrain.errors import InputError
from hvdtrain.parallel import broadcast, sparse, step_scope
from hvdtrain.parallel.collectives import Exchange
from hvdtrain.runtime import control, notices, world


class Form(enum.IntEnum):
    """Where ranks differ, all use the greatest, to which the others can be converted."""

    NONE = 0
    SHARED = 1  # slices of lookups that all examples share
    DISTINCT = 2  # one slice for each row that any example looks up
    SPARSE = 3
    DENSE = 4


def form_of(gradient: Gradient) -> Form:
    if gradient is None:
        return Form.NONE
    if not isinstance(gradient, tf.IndexedSlices):
        return Form.DENSE
    if sparse.are_distinct(gradient.indices):
        return Form.DISTINCT
    return Form.SHARED if sparse.is_shared(gradient.indices) else Form.SPARSE


class Planner:
    """Remembers what the ranks have agreed for one optimizer.

    Args:
        allows_join: Agree through Horovod, which is slower, but answers for a rank that waits in `join`.
    """

    def __init__(self, is_sharded: Callable[[], bool] = bool, *, allows_join: bool = False) -> None:
        self.is_sharded, self.allows_join = is_sharded, allows_join
        self._traced: dict[tuple[str, ...], list[Form]] = {}
        self.has_slices = self.has_traced = False

    def conform(
        self, gradients: Sequence[Gradient], variables: Sequence[Variable]
    ) -> tuple[list[Gradient], list[Form]]:
        """Gradients that have the same form on every rank, and those forms.

        Eager calls agree every time. Graphs agree once, since ranks may retrace at different moments.
        """
        for gradient, variable in zip(gradients, variables, strict=True):
            if step_scope.is_active() and sparse.lookups_in(gradient)[1:]:
                step_scope.differs_on_slices(f"{name_of(variable)} is looked up both by example and for all examples")
        own, key = [form_of(gradient) for gradient in gradients], tuple(map(key_of, variables))
        if tf.executing_eagerly():
            plan = _agree(own, variables, self)
        elif key in self._traced:
            plan = self._traced[key]
        else:
            plan = self._traced[key] = _agree(own, variables, self)
            self.has_traced = True
        self.has_slices |= any(Form.NONE < form < Form.DENSE for form in plan)
        return [_convert(*entry) for entry in zip(gradients, variables, plan, strict=True)], plan

    def as_they_are(
        self, gradients: Sequence[Gradient], variables: Sequence[Variable], is_whole: Sequence[bool]
    ) -> tuple[list[Gradient], list[Form]]:
        """`conform` for a step that is the same on all ranks. A gradient that `is_whole` is not to be sent."""
        own = [
            Form.NONE if g is None else Form.SPARSE if isinstance(g, tf.IndexedSlices) else Form.DENSE
            for g in gradients
        ]
        _warn_of_dead(variables, own, self)
        self.has_traced |= not tf.executing_eagerly()
        self.has_slices |= Form.SPARSE in own
        sent = [Form.NONE if whole else form for form, whole in zip(own, is_whole, strict=True)]
        return [_convert(*entry) for entry in zip(gradients, variables, own, strict=True)], sent


def _agree(own: list[Form], variables: Sequence[Variable], planner: Planner) -> list[Form]:
    shapes = zlib.crc32(repr([tuple(variable.shape) for variable in variables]).encode(), planner.is_sharded())
    if planner.allows_join and world.current().size > 1:
        agreed_shapes, highest = _merged_by_horovod(shapes, own)
    else:
        agreed_shapes, highest = control.allreduce("an optimizer's apply", (shapes, bytes(own)), _merged)
    if agreed_shapes < 0:
        advice = "build the same model and train the same variables on every rank, with None for a missing gradient"
        broadcast.require_same_layout(variables, advice)
        if not control.are_equal("an optimizer's apply", planner.is_sharded()):
            raise InputError("the optimizer is sharded on some ranks only; give shard=True on all of them or on none")
    _warn_of_dead(variables, plan := list(map(Form, highest)), planner)
    return plan


def _warn_of_dead(variables: Sequence[Variable], plan: Sequence[Form], planner: Planner) -> None:
    if dead := [name_of(v) for v, form in zip(variables, plan, strict=True) if form is Form.NONE]:
        notices.warn_once(
            f"no rank has a gradient for {', '.join(dead)}, which will not be trained; "
            "if that is intended, set trainable=False",
            about=planner,
        )


def _merged(one: tuple[int, bytes], other: tuple[int, bytes]) -> tuple[int, bytes]:
    """The checksum of the shapes, or -1 if the two differ, and the higher form of each gradient."""
    return one[0] if one[0] == other[0] else -1, bytes(map(max, one[1], other[1]))


def _merged_by_horovod(shapes: int, forms: list[Form]) -> tuple[int, bytes]:
    """`_merged` over all ranks, as a maximum to which the zeros of a joined rank make no difference."""
    own = [shapes, 2**32 - shapes, *map(int, forms)]
    try:
        with tf.init_scope(), Exchange("forms") as exchange:
            highest = exchange.allreduce_max(tf.constant(own, tf.int64)).numpy().tolist()
    except tf.errors.FailedPreconditionError:
        # The ranks have different numbers of variables.
        return -1, bytes(forms)
    return shapes if highest[:2] == own[:2] else -1, bytes(highest[2:])


def _convert(gradient: Gradient, variable: Variable, form: Form) -> Gradient:
    if form is Form.NONE:
        if gradient is not None:
            raise InputError(
                f"{name_of(variable)} had no gradient on any rank when this optimizer was first traced, and has "
                "one now; pass only the variables that each function trains, or zeros in place of None"
            )
        return None
    shape = tuple(variable.shape)
    if form is Form.DENSE:
        return (
            tf.zeros(shape, variable.dtype) if gradient is None else _shaped(tf.convert_to_tensor(gradient), variable)
        )
    if isinstance(gradient, tf.IndexedSlices):
        values, rows = gradient.values, tf.cast(gradient.indices, tf.int64)
    else:
        values = tf.zeros((0, *shape[1:]), variable.dtype) if gradient is None else gradient
        rows = tf.range(tf.shape(values, tf.int64)[0])
    return tf.IndexedSlices(values, rows, tf.constant(shape, tf.int64))


def _shaped(gradient: tf.Tensor, variable: Variable) -> tf.Tensor:
    """A bucket is flat, so a gradient of the right size but the wrong shape would be scrambled without an error."""
    shape = tuple(variable.shape)
    if gradient.shape.is_fully_defined() and gradient.shape == shape:
        return gradient
    own = gradient.shape.as_list() if gradient.shape.rank else []
    if len(own) > len(shape) or any(
        n not in (None, 1, wanted) for n, wanted in zip(own[::-1], shape[::-1], strict=False)
    ):
        raise InputError(
            f"{name_of(variable)} has shape {shape} and its gradient {gradient.shape}; "
            "pass gradients and variables in the same order"
        )
    return tf.broadcast_to(gradient, tf.constant(shape, tf.int64, [len(shape)]))
