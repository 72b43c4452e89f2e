"""Making a Keras optimizer keep only shards of its slots.

A *slot* is state that an optimizer keeps for one of the model's variables, such as Adam's momentum.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping

import keras
import tensorflow as tf

from hvdtrain.backend import hooks, private
from hvdtrain.backend.attachments import Attachment
from hvdtrain.backend.shards import SHARD, Shard
from hvdtrain.backend.variables import Variable, key_of

# Of a slot that the optimizer's `build` has assigned: the variable that it is for.
ASSIGNED_FOR = Attachment[Variable]("assigned_for")


def listed(optimizer: keras.Optimizer) -> Iterator[tuple[keras.Variable, Variable]]:
    """Each slot with its variable. Optimizers keep their slots in lists that run parallel to their variables."""
    trained, own = private.variables_trained_by(optimizer), private.own_variables(optimizer)
    known = {id(None), *map(id, own)}
    for value in vars(optimizer).values():
        is_parallel = isinstance(value, list | tuple) and len(value) == len(trained) and value is not own
        if is_parallel and known.issuperset(map(id, value)):
            yield from ((slot, variable) for slot, variable in zip(value, trained, strict=True) if slot is not None)


def cut(slot: keras.Variable, shard: Shard) -> None:
    """Free all of `slot` but this rank's shard."""
    _keep_shard(slot, shard)
    _set_shape(slot, shard.shape)


def _keep_shard(slot: keras.Variable, shard: Shard) -> None:
    SHARD.set(slot, shard)
    if not shard.is_whole:
        with tf.init_scope(), tf.device(slot.value.device):
            # A slice may share the buffer of the whole, and would keep it alive.
            own = tf.raw_ops.DeepCopy(x=shard.of(slot.value.read_value()))
            vars(slot)[private.uncast_value.name] = tf.Variable(own, trainable=False, name=slot.name)


def _set_shape(slot: keras.Variable, shape: tuple[int, ...]) -> None:
    vars(slot).update({private.variable_shape.name: shape, private.variable_ndim.name: len(shape)})


@contextlib.contextmanager
def cut_as_made(optimizer: keras.Optimizer, shards: Mapping[str, Shard]) -> Iterator[None]:
    """Surround `build`, so that the whole state never exists at once. `shards` is by the variables' keys.

    Until the block ends a slot still has the whole shape, and takes its shard of what is assigned to it.
    """
    with contextlib.ExitStack() as stack:

        def add(
            original: Callable[..., keras.Variable], reference_variable: Variable, *args: object, **kwargs: object
        ) -> keras.Variable:
            slot = original(reference_variable, *args, **kwargs)
            if (shard := shards.get(key_of(reference_variable))) is None:
                return slot

            def assign(original: Callable[..., object], value: tf.Tensor, *args: object, **kwargs: object) -> object:
                ASSIGNED_FOR.set(slot, reference_variable)
                return original(tf.raw_ops.DeepCopy(x=shard.of(value)), *args, **kwargs)

            _keep_shard(slot, shard)
            stack.enter_context(hooks.ASSIGN_SLOT.installed(assign, on=slot.value))
            stack.callback(_set_shape, slot, shard.shape)
            return slot

        stack.enter_context(hooks.ADD_SLOT.installed(add, on=optimizer))
        yield
