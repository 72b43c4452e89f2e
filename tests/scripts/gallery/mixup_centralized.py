"""MixUp in the pipeline and CutMix in the step, with an optimizer that centralises its gradients."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

rng = np.random.default_rng(0)
x = rng.random((40, 8, 8, 1), dtype="float32")
y = keras.utils.to_categorical(rng.integers(0, 3, 40), 3).astype("float32")


def mix_up(one, two):
    size = tf.shape(one[0])[0]
    first, second = tf.random.gamma([size], 0.4), tf.random.gamma([size], 0.4)
    weight = first / (first + second)
    x_weight, y_weight = tf.reshape(weight, (size, 1, 1, 1)), tf.reshape(weight, (size, 1))
    return one[0] * x_weight + two[0] * (1 - x_weight), one[1] * y_weight + two[1] * (1 - y_weight)


class CutMixModel(keras.Sequential):
    def train_step(self, data):
        images, labels = data
        order = tf.random.shuffle(tf.range(tf.shape(images)[0]))
        side = tf.random.uniform([], 2, 6, dtype=tf.int32)
        inside = tf.cast(tf.range(8) < side, tf.float32)
        box = (inside[:, None] * inside[None, :])[None, :, :, None]
        area = tf.reduce_mean(box)
        images = images * (1 - box) + tf.gather(images, order) * box
        labels = labels * (1 - area) + tf.gather(labels, order) * area
        return super().train_step((images, labels))


class CentralizedRMSprop(keras.optimizers.RMSprop):
    def update_step(self, gradient, variable, learning_rate):
        if len(gradient.shape) > 1:
            gradient -= ops.mean(gradient, axis=list(range(len(gradient.shape) - 1)), keepdims=True)
        super().update_step(gradient, variable, learning_rate)


one = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(40).batch(11)
two = tf.data.Dataset.from_tensor_slices((x, y)).shuffle(40).batch(11)
train_ds = tf.data.Dataset.zip((one, two)).map(mix_up)

model = CutMixModel([keras.Input((8, 8, 1)), layers.Conv2D(4, 3, activation="relu"), layers.Flatten()])
model.add(layers.Dense(3, activation="softmax"))
loss = keras.losses.CategoricalCrossentropy(label_smoothing=0.1)
model.compile(CentralizedRMSprop(0.003, epsilon=1e-3), loss, metrics=["accuracy"])
history = model.fit(train_ds, epochs=2)

result = [*model.get_weights(), *map(np.array, history.history.values()), *model.evaluate(x, y, batch_size=17)]
