"""Running Keras's own `apply` on this rank's shards.

Most of an update is elementwise, and cannot tell a shard from a variable. The rest is replaced here: the norms for
clipping, and a loss scaler's test for overflow, are taken over all ranks.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator

import keras
import tensorflow as tf

from hvdtrain.backend import hooks, private, xla
from hvdtrain.backend.attachments import Attachment
from hvdtrain.backend.optimizers import parts_of
from hvdtrain.backend.shards import Shard
from hvdtrain.backend.variables import Gradient, Variable, host_view, key_of
from hvdtrain.errors import InputError
from hvdtrain.parallel import collectives, drift, step_scope
from hvdtrain.parallel.sharding import state, weights
from hvdtrain.parallel.weighting import scaled, scaled_gradient
from hvdtrain.runtime import world

_HAS_UPDATED = Attachment[bool]("has_updated")


class ShardedUpdate:
    """One update of `variables`. Every rank must make it.

    Attributes:
        buckets: Those of all the optimizer's parts.
    """

    def __init__(self, optimizer: keras.Optimizer, grads: list[Gradient], variables: list[Variable]) -> None:
        self._optimizer, self._variables, self._layouts = optimizer, variables, state.layouts_of(optimizer)
        _require_same_start(optimizer, variables)
        self.buckets = [bucket for _, layout in self._layouts for bucket in layout.buckets]
        self._shards = {key: shard for _, layout in self._layouts for key, shard in layout.shards.items()}
        self._keys = list(map(key_of, variables))
        pairs = [(grad, v) for grad, v in zip(grads, variables, strict=True) if grad is not None]
        self._updated = [key_of(v) for _, v in pairs if not getattr(v, "overwrite_with_gradient", False)]
        self._elsewhere = {key for key, shard in self._shards.items() if not shard.size}
        for part, _ in self._layouts:
            # A part that is given no gradient would skip its update, and with it the collectives inside.
            if (keys := self._updated_by(part)) and self._elsewhere.issuperset(keys):
                self._elsewhere.remove(keys[0])

    def _updated_by(self, part: keras.Optimizer) -> list[str]:
        trained = set(map(key_of, private.variables_trained_by(part)))
        return [key for key in self._updated if key in trained]

    def own(self, sums: list[Gradient]) -> list[Gradient]:
        """This rank's shard of each gradient. Those from a reduce-scatter are shards already."""
        return [
            None if key in self._elsewhere else _shard_of(total, self._shards.get(key))
            for total, key in zip(sums, self._keys, strict=True)
        ]

    @contextlib.contextmanager
    def on_shards(self) -> Iterator[list[Variable]]:
        """Yields what to update in place of the variables. When the block ends, all ranks have the new weights."""
        with weights.changed_in_shards(self._layouts) as stand_ins, contextlib.ExitStack() as stack:
            for part, _ in self._layouts:
                stack.enter_context(hooks.CLIP.installed(functools.partial(self._clip, part), on=part))
                if not state.is_elementwise(part):
                    stack.enter_context(hooks.UPDATE_STEP.installed(_update_unless_empty, on=part))
            for part in parts_of(self._optimizer):
                if isinstance(part, keras.optimizers.LossScaleOptimizer):
                    stack.enter_context(hooks.CHECK_FINITE.installed(_are_finite_everywhere, on=part))
            yield [stand_ins.get(key_of(variable), variable) for variable in self._variables]

    @tf.autograph.experimental.do_not_convert
    def _clip(
        self, part: keras.Optimizer, original: Callable[..., list[Gradient]], grads: list[Gradient]
    ) -> list[Gradient]:
        limit = part.clipnorm or part.global_clipnorm
        if not limit or limit < 0:
            return original(grads)
        keys = self._updated_by(part)
        places = [place for place, key in enumerate(keys) if key not in self._elsewhere]
        is_wide = any(tf.as_dtype(v.dtype) == tf.float64 for v in private.variables_trained_by(part))
        squares = [tf.zeros([], tf.float64 if is_wide else tf.float32)] * len(keys)
        for place, grad in zip(places, grads, strict=True):
            # What every rank holds is counted once.
            if keys[place] in self._shards or world.current().is_chief:
                values = grad.values if isinstance(grad, tf.IndexedSlices) else grad
                squares[place] = tf.reduce_sum(tf.square(tf.cast(values, squares[place].dtype)))
        totals = collectives.allreduce(tf.stack(squares), "norms")
        if part.clipnorm:
            factors = limit / tf.maximum(tf.sqrt(totals), limit)
            return [scaled_gradient(grad, factors[place]) for place, grad in zip(places, grads, strict=True)]
        # As in Keras, an infinite norm gives NaN, and slices become dense.
        norm = tf.sqrt(tf.reduce_sum(totals))
        return [scaled(tf.convert_to_tensor(grad), limit / tf.maximum(norm, limit) + (norm - norm)) for grad in grads]


def _require_same_start(optimizer: keras.Optimizer, variables: list[Variable]) -> None:
    """The first update would mix the ranks' weights, and a broadcast after it could not bring back the chief's."""
    # `fit` and `Loop` trace their steps first, and broadcast before they run them.
    if _HAS_UPDATED.get(optimizer) or step_scope.is_active():
        return
    with tf.init_scope():
        if not drift.agree([drift.checksum(host_view(variable)) for variable in variables]):
            raise InputError(
                "the ranks hold different weights at the first update of a sharded optimizer; "
                "call hvdtrain.broadcast_variables(model) before the first step, not after it"
            )
    _HAS_UPDATED.set(optimizer, True)


@tf.autograph.experimental.do_not_convert
def _update_unless_empty(original: Callable[..., None], grad: Gradient, variable: tf.Variable, rate: object) -> None:
    if math.prod(variable.shape):
        original(grad, variable, rate)


@tf.autograph.experimental.do_not_convert
def _are_finite_everywhere(original: Callable[..., tf.Tensor], grads: list[Gradient]) -> tf.Tensor:
    return collectives.allreduce(tf.cast(~original(grads), tf.float32), "overflow") == 0


def _shard_of(grad: Gradient, shard: Shard | None) -> Gradient:
    if grad is None or shard is None or shard.is_whole:
        return grad
    if not shard.size:
        return tf.zeros(shard.shape, grad.dtype)
    if isinstance(grad, tf.IndexedSlices):
        return _own_slices(grad, shard)
    return grad if grad.shape == shard.shape else shard.of(grad)


def _own_slices(grad: tf.IndexedSlices, shard: Shard) -> tf.IndexedSlices:
    """They stay unmerged. For a flat shard, each element becomes a slice."""
    row_size = math.prod(shard.shape[1:])
    pieces = math.prod(shard.whole[1:]) // row_size
    rows = tf.cast(grad.indices, tf.int64)[:, None] * pieces + tf.range(pieces, dtype=tf.int64)
    rows = tf.reshape(rows, [-1]) - shard.span.start // row_size
    values, is_own = tf.reshape(grad.values, [-1, *shard.shape[1:]]), (rows >= 0) & (rows < shard.shape[0])
    if xla.is_tracing():
        # XLA needs fixed shapes and gets zeros, which update the same.
        values = tf.where(tf.reshape(is_own, [-1] + [1] * len(shard.shape[1:])), values, tf.zeros_like(values))
        rows = tf.where(is_own, rows, tf.zeros_like(rows))
    else:
        values, rows = tf.boolean_mask(values, is_own), tf.boolean_mask(rows, is_own)
    return tf.IndexedSlices(values, rows, tf.constant(shard.shape, tf.int64))
