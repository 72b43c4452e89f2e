"""The arguments of `fit`, `evaluate`, `predict` and `Loop` that say how the input is read."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.backend import private
from hvdtrain.backend.structures import Array, Nested
from hvdtrain.data.counts import require_count
from hvdtrain.errors import InputError

KERAS_BATCH_SIZE = 32

# `sampler(step, rng)` returns the indices of the examples in a global batch.
Sampler = Callable[[int, np.random.Generator], object]


@dataclass(frozen=True)
class FeedOptions:
    """An input that is already batched ignores `batch_size`, and unless it is a `PyDataset`, `shuffle` too."""

    batch_size: int | None = None
    shuffle: bool = False
    training: bool = False
    class_weight: Mapping[int, float] | None = None
    sampler: Sampler | None = None
    steps_per_epoch: int | None = None
    validation_split: float = 0.0

    def __post_init__(self) -> None:
        require_count("batch_size", self.batch_size)

    def subset(self, count: int) -> range:
        """Which of `count` examples to read. With `validation_split`, the last ones are for validation."""
        if not self.validation_split:
            return range(count)
        boundary = math.floor(count * (1.0 - self.validation_split))
        if not 0 < boundary < count:
            raise InputError(
                f"validation_split={self.validation_split} leaves one side of {count} examples empty; change it"
            )
        return range(boundary) if self.training else range(boundary, count)

    def with_class_weights(self, batch: Nested[Array]) -> Nested[Array]:
        """`batch`, with the sample weights that `class_weight` asks for."""
        if self.class_weight is None:
            return batch
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)
        if sample_weight is not None or y is None or tf.nest.is_nested(y):
            raise InputError("class_weight needs one array of targets and no sample_weight; use sample_weight alone")
        return x, y, private.weights_of_classes(y, self.class_weight)
