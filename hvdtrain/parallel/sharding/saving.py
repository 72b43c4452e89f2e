"""Keras's own files, for a sharded optimizer. One rank writes them, so they cannot hold its state."""

import functools
from collections.abc import Callable, Mapping

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.backend import hooks
from hvdtrain.backend.shards import SHARD
from hvdtrain.runtime import notices


def attach(optimizer: keras.Optimizer) -> None:
    hooks.SAVE_OPTIMIZER.install(functools.partial(_save, optimizer), on=optimizer)
    hooks.LOAD_OPTIMIZER.install(functools.partial(_load, optimizer), on=optimizer)


def _save(optimizer: keras.Optimizer, original: Callable[..., None], store: object) -> None:
    if not any(map(SHARD.get, optimizer.variables)):
        return original(store)
    return notices.warn_once(
        "a file that Keras saves leaves out the state of a sharded optimizer; "
        "to resume training exactly, give hvdtrain.fit or Loop a run_dir"
    )


def _load(optimizer: keras.Optimizer, original: Callable[..., None], store: Mapping[str, np.ndarray]) -> None:
    """Take this rank's shards from the file of an optimizer that was not sharded."""
    if len(store.keys()) != len(optimizer.variables):
        return original(store)
    for index, variable in enumerate(optimizer.variables):
        value = store[str(index)]
        if (shard := SHARD.get(variable)) and tuple(value.shape) == shard.whole:
            value = tf.raw_ops.DeepCopy(x=shard.of(tf.convert_to_tensor(np.asarray(value))))
        variable.assign(value)
    return None
