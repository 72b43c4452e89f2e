"""`hvd.SyncBatchNormalization`."""

from typing import Any

import keras
import tensorflow as tf

from hvdtrain.compat import job, refusals
from hvdtrain.parallel.batch_norm import sync_batch_norm


class SyncBatchNormalization(keras.layers.BatchNormalization):
    """Batch norm over the examples of all ranks. Every rank must make each call in training, and take its gradient."""

    def __init__(self, fused: bool | None = False, **kwargs: Any) -> None:
        if fused is None or fused:
            refusals.refuse(f"fused={fused}", "leave it out, as Keras 3 has no such choice")
        super().__init__(**kwargs)
        if job.has_other_ranks():
            sync_batch_norm(self)

    def _moments(self, inputs: tf.Tensor, mask: Any) -> tuple[tf.Tensor, tf.Tensor]:
        # `sync_batch_norm` hides this method, so it is reached only by a layer that was made before `init` or is alone.
        return sync_batch_norm(self)._moments(inputs, mask) if job.has_other_ranks() else super()._moments(inputs, mask)
