"""A Horovod tape loop with only its import changed: hvdtrain run -np 2 examples/from_horovod_tape.py"""

import keras
import numpy as np
import tensorflow as tf

import hvdtrain.compat as hvd

hvd.init()
if gpus := tf.config.list_physical_devices("GPU"):
    tf.config.set_visible_devices(gpus[hvd.local_rank() % len(gpus)], "GPU")
    tf.config.experimental.set_memory_growth(gpus[hvd.local_rank() % len(gpus)], True)
keras.utils.set_random_seed(0)

x = np.random.normal(size=(1920, 8)).astype("float32")
y = (x[:, :1] > x[:, 1:2]).astype("float32")
batches = tf.data.Dataset.from_tensor_slices((x, y)).shard(hvd.size(), hvd.rank()).batch(120 // hvd.size())

model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(16, "tanh"), keras.layers.Dense(1, "sigmoid")])
optimizer = keras.optimizers.SGD(0.1, momentum=0.9)
hvd.broadcast_variables(model.variables, root_rank=0)


@tf.function
def train(features: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(keras.losses.binary_crossentropy(labels, model(features, training=True)))
    gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_variables)
    optimizer.apply(gradients, model.trainable_variables)
    return loss


for epoch in range(3):
    loss = hvd.allreduce(np.mean([train(*batch) for batch in batches]))
    if hvd.rank() == 0:
        print(f"epoch {epoch + 1}: loss {loss:.4f}")
if hvd.rank() == 0:
    model.save("model.keras")
