"""Bringing the ranks' copies of a model into agreement before it is evaluated or saved."""

import contextlib
import weakref
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.parallel import broadcast, collectives
from hvdtrain.runtime import control, notices, world

_examples_seen: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class LocalStatistics:
    """The moving statistics of the batch norm layers that each see only their own rank's examples."""

    def __init__(self, models: Sequence[Any]) -> None:
        layers = [layer for model in models for layer in model._flatten_layers()]
        self.layers = [
            layer
            for layer in dict.fromkeys(layers if world.current().size > 1 else ())
            if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable and layer.built
        ]
        self.variables = [v for layer in self.layers for v in (layer.moving_mean, layer.moving_variance)]

    def warn(self) -> None:
        if self.layers:
            notices.warn_once(
                f"batch norm ({self.layers[0].name} and {len(self.layers) - 1} more) is not synchronised: it sees "
                "only each rank's examples, so the result depends on the number of ranks; freeze it to avoid that",
                about=self.layers[0],
            )

    @contextlib.contextmanager
    def step_on(self, examples: int) -> Iterator[None]:
        """Count a step's examples. A filler leaves the statistics as they were."""
        before = [] if examples else [(v, tf.convert_to_tensor(v)) for v in self.variables]
        yield
        for variable, value in before:
            variable.assign(value)
        for layer in self.layers:
            _examples_seen[layer] = _examples_seen.get(layer, 0) + examples

    def average(self) -> None:
        """Average over ranks, by the examples each has seen since the last time. Every rank must call."""
        if not self.layers:
            return
        seen = max(_examples_seen.pop(layer, 0) for layer in self.layers)
        counts = control.collect("the averaging of batch norm", seen)
        weight = seen / sum(counts) if any(counts) else 1 / len(counts)
        own = np.concatenate([variable.numpy().astype(np.float64).ravel() for variable in self.variables])
        means = collectives.total(tf.constant(own * weight), "statistics").numpy()
        ends = np.cumsum([np.prod(variable.shape) for variable in self.variables])
        for variable, mean in zip(self.variables, np.split(means, ends[:-1]), strict=True):
            variable.assign(mean.reshape(variable.shape))


def align(model: Any) -> None:
    """Make `model` the same on all ranks. Every rank must call."""
    if world.current().size == 1:
        return
    statistics = LocalStatistics([model])
    local = {id(variable) for variable in statistics.variables}
    checksum = 0
    for variable in model.weights:
        if id(variable) not in local:
            checksum = zlib.crc32(np.asarray(variable.numpy()).tobytes(), checksum)
    if len(set(control.collect("a comparison of weights", checksum))) == 1:
        statistics.average()
    else:
        notices.warn(f"the ranks hold different weights for {model.name}; all now take the chief's")
        broadcast.broadcast_variables(model)
