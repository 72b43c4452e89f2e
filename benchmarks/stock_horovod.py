"""One rank of stock Horovod on tf-keras, with the tape loop that Horovod's guide to TensorFlow 2 describes.

With the argument `pinned`, it also takes a share of the cores as an hvdtrain rank does.
"""

import os
import sys

import horovod.tensorflow as hvd
import tensorflow as tf
import tf_keras as keras

from benchmarks.stopwatch import PER_RANK, STEPS, Stopwatch, digits


def take_cores() -> None:
    cores = sorted(os.sched_getaffinity(0))[hvd.local_rank() :: hvd.local_size()]
    for thread in os.listdir("/proc/self/task"):  # noqa: PTH208
        os.sched_setaffinity(int(thread), cores)
    tf.config.threading.set_intra_op_parallelism_threads(len(cores))
    tf.config.threading.set_inter_op_parallelism_threads(len(cores))


def build_model() -> keras.Model:
    blocks = [
        layer
        for channels in (32, 64)
        for layer in (keras.layers.Conv2D(channels, 5, padding="same", activation="relu"), keras.layers.MaxPool2D())
    ]
    head = [keras.layers.Flatten(), keras.layers.Dense(1024, "relu"), keras.layers.Dropout(0.4), keras.layers.Dense(10)]
    return keras.Sequential([keras.Input((28, 28, 1)), *blocks, *head])


def main() -> None:
    hvd.init()
    if "pinned" in sys.argv:
        take_cores()
    model, stopwatch = build_model(), Stopwatch()
    assert model.count_params() == 3_274_634
    # The legacy class is the one that Horovod supports, and has a fused kernel on the CPU.
    optimizer = keras.optimizers.legacy.Adam(1e-3)
    cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    @tf.function
    def step(images: tf.Tensor, labels: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = cross_entropy(labels, model(tf.cast(images, tf.float32) / 255, training=True))
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))

    hvd.broadcast_variables(model.variables, root_rank=0)
    shard = tf.data.Dataset.from_tensor_slices(digits(PER_RANK * STEPS, seed=hvd.rank()))
    for images, labels in shard.shuffle(PER_RANK * STEPS).batch(PER_RANK).prefetch(2):
        step(images, labels)
        stopwatch.tick()
    stopwatch.report(model.get_weights())


if __name__ == "__main__":
    main()
