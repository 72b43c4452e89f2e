"""Horovod's tensor operations, made safe to use in graphs.

Horovod pairs tensors across ranks by the name of their graph node, so ranks whose graphs differ would mix
them up. Here a name depends only on an exchange's label and the position within it. Exchanges with one
label take turns through a variable, their ticket.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any, Self

import tensorflow as tf
from horovod.tensorflow import mpi_ops

from hvdtrain.runtime import control, devices, world
from hvdtrain.runtime.errors import InputError
from hvdtrain.runtime.horovod_patches import NAME_END

_tickets: dict[str, tf.Variable] = {}


def _ticket(label: str) -> tf.Variable:
    if label not in _tickets:
        with tf.init_scope(), tf.device("/CPU:0"):
            _tickets[label] = tf.Variable(0, trainable=False, name=f"{label}_ticket")
    return _tickets[label]


class Exchange:
    """A set of collectives, each of which starts as soon as its input is ready.

    Every rank must make the same calls inside the `with` block. Exchanges with the same label run one
    after another, so a name is never in flight twice. Results carry no gradient. In a world of one,
    every method returns its input.
    """

    def __init__(self, label: str) -> None:
        self._label = label
        self._alone = world.current().size == 1
        self._turn: tf.Tensor | None = None
        self._issued = 0
        self._results: list[tf.Tensor] = []

    def __enter__(self) -> Self:
        if self._alone:
            return self
        control.require_all_ranks("an exchange of tensors")
        if tf.__internal__.get_enclosing_xla_context() is not None:
            raise InputError(
                "tensors cannot cross ranks inside XLA; remove jit_compile=True from the tf.function that "
                "applies gradients, gathers or synchronises batch norm, or keep it on an inner function that does not"
            )
        if not tf.executing_eagerly():
            self._turn = _ticket(self._label).read_value()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None and self._turn is not None:
            with tf.control_dependencies(self._results):
                _ticket(self._label).assign(self._turn, read_value=False)

    def sum(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """The sums over ranks of tensors of one type, which travel as one message."""
        return self._reduce(tensors, mpi_ops.Sum)

    def max(self, tensor: tf.Tensor) -> tf.Tensor:
        return self._reduce([tensor], mpi_ops.Max)[0]

    def concatenate(self, tensor: tf.Tensor) -> tf.Tensor:
        """All ranks' tensors joined on axis 0, where their lengths may differ."""
        shape = tf.TensorShape([None]).concatenate(tensor.shape[1:])
        return self._issue(lambda sent, **name: [mpi_ops.allgather(sent[0], **name)], [tensor], [shape])[0]

    def broadcast(self, tensor: tf.Tensor, root: int) -> tf.Tensor:
        return self._issue(lambda sent, **name: [mpi_ops.broadcast(sent[0], root, **name)], [tensor], [tensor.shape])[0]

    def _reduce(self, tensors: Sequence[tf.Tensor], operation: int) -> list[tf.Tensor]:
        def reduce(sent: list[tf.Tensor], **name: Any) -> list[tf.Tensor]:
            # A group is copied through Horovod's fusion buffer; a tensor on its own need not be.
            if len(sent) == 1:
                return [mpi_ops._allreduce(sent[0], op=operation, **name)]
            return list(mpi_ops._grouped_allreduce(sent, op=operation, **name))

        return self._issue(reduce, tensors, [tensor.shape for tensor in tensors])

    def _issue(
        self,
        operation: Callable[..., list[tf.Tensor]],
        tensors: Sequence[tf.Tensor],
        shapes: list[tf.TensorShape],
    ) -> list[tf.Tensor]:
        sent = [tf.stop_gradient(tensor) for tensor in tensors]
        if self._alone:
            return sent
        through_host = tf.device("/CPU:0") if devices.gpus_are_shared() else contextlib.nullcontext()
        with through_host, tf.control_dependencies([] if self._turn is None else [self._turn]):
            results = operation(sent, name=f"{self._label}_{self._issued}{NAME_END}", ignore_name_scope=True)
        self._issued += 1
        if self._turn is not None:
            # TensorFlow would have each stateful operation wait for the one before it.
            if ordering := results[0].graph.experimental_acd_manager:
                ordering.run_independently(results[0].op)
            self._results += results
            for result, shape in zip(results, shapes, strict=True):
                result.set_shape(shape)
        return results


def total(tensor: tf.Tensor, label: str) -> tf.Tensor:
    """The sum of one tensor over the ranks. Every rank must call."""
    with Exchange(label) as exchange:
        return exchange.sum([tensor])[0]
