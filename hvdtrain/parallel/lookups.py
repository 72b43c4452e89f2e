"""Looking rows up in an embedding without copying its table.

Keras reads the variable and then gathers from the result. Once a variable has had a sparse update, TensorFlow
copies all of it at each such read.
"""

import contextlib
from typing import Any

import keras
import tensorflow as tf
from keras.src import ops

from hvdtrain.parallel.patching import replaced

_plain_take = keras.ops.take


def in_place() -> contextlib.AbstractContextManager[None]:
    return replaced(ops, "take", _take)


@tf.autograph.experimental.do_not_convert
def _take(x: Any, indices: Any, axis: int | None = None) -> Any:
    is_table = isinstance(x, keras.Variable) and axis == 0 and isinstance(indices, tf.Tensor)
    # The value is a tensor where Keras has cast it or a scope has replaced it.
    if not (is_table and isinstance(table := x.value, tf.Variable)):
        return _plain_take(x, indices, axis)
    return tf.gather(table, tf.where(indices < 0, indices + x.shape[0], indices))
