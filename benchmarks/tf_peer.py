"""What the two peers on tf-keras share."""

from collections.abc import Callable

import tensorflow as tf
import tf_keras as keras

from benchmarks.trials import RANK, Case, TrialTimer


def model_and_optimizer(
    case: Case,
) -> tuple[keras.Model, keras.optimizers.Optimizer | keras.optimizers.legacy.Optimizer]:
    # The legacy classes are those that Horovod supports, and have fused kernels on the CPU. They lack AdamW.
    optimizers = keras.optimizers if case.spec.optimizer == "adamw" else keras.optimizers.legacy
    return case.spec.build(keras), case.spec.optimizer_from(optimizers)


def shard(case: Case) -> tf.data.Dataset:
    examples = tf.data.Dataset.from_tensor_slices(case.examples(seed=RANK))
    return examples.shuffle(len(examples)).batch(case.per_rank, drop_remainder=True).repeat().prefetch(tf.data.AUTOTUNE)


def run_trials(case: Case, timer: TrialTimer, model: keras.Model, step: Callable[[], object]) -> None:
    for _ in range(case.trials):
        for _ in range(case.steps):
            step()
        timer.end_trial()
    timer.end_case(weight.numpy() for weight in model.trainable_weights)
    keras.backend.clear_session()
