"""What the two peers on tf-keras share."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf
import tf_keras as keras

from benchmarks.turns import RANK, Heat, Turns


def model_and_optimizer(heat: Heat) -> tuple[Any, Any]:
    # The legacy classes are those that Horovod supports, and have fused kernels on the CPU.
    return heat.subject.build(keras), heat.subject.optimizer_from(keras.optimizers.legacy)


def shard(heat: Heat) -> tf.data.Dataset:
    examples = tf.data.Dataset.from_tensor_slices(heat.examples(seed=RANK))
    return examples.shuffle(len(examples)).batch(heat.per_rank, drop_remainder=True).repeat().prefetch(tf.data.AUTOTUNE)


def take_turns(heat: Heat, turns: Turns, model: Any, step: Callable[[], object]) -> None:
    for _ in range(heat.turns):
        for _ in range(heat.steps):
            step()
        turns.end_turn()
    turns.end_heat(weight.numpy() for weight in model.trainable_weights)
    keras.backend.clear_session()
