"""Barlow twins: decorrelate two views' features over a batch whose size is read from the static shape."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(0)
SEED = 42
keras.utils.set_random_seed(SEED)
images = rng.random((47, 8, 8, 3), dtype="float32")


def augment(image):
    image = tf.image.random_crop(tf.image.random_flip_left_right(image), (6, 6, 3))
    return tf.clip_by_value(tf.image.random_brightness(image, 0.2), 0, 1)


def view():
    return tf.data.Dataset.from_tensor_slices(images).shuffle(47, seed=SEED).map(augment)


dataset = tf.data.Dataset.zip((view(), view())).batch(11, drop_remainder=True).prefetch(tf.data.AUTOTUNE)


class BarlowLoss(keras.losses.Loss):
    def standardize(self, z):
        return (z - tf.reduce_mean(z, axis=0)) / tf.math.reduce_std(z, axis=0)

    def call(self, z_a, z_b):
        correlation = tf.transpose(self.standardize(z_a)) @ self.standardize(z_b) / z_a.shape[0]
        off_diagonal = tf.linalg.set_diag(correlation, tf.zeros(correlation.shape[0]))
        return tf.reduce_sum((tf.linalg.diag_part(correlation) - 1) ** 2) + 5e-3 * tf.reduce_sum(off_diagonal**2)


class BarlowModel(keras.Model):
    def __init__(self):
        super().__init__()
        stack = [layers.Conv2D(4, 3), layers.Flatten(), layers.Dense(8), layers.BatchNormalization(), layers.ReLU()]
        self.model = keras.Sequential([keras.Input((6, 6, 3)), *stack, layers.Dense(5)])
        self.loss_tracker = keras.metrics.Mean(name="loss")

    @property
    def metrics(self):
        return [self.loss_tracker]

    def train_step(self, batch):
        y_a, y_b = batch
        with tf.GradientTape() as tape:
            loss = self.loss(self.model(y_a, training=True), self.model(y_b, training=True))
        weights = self.model.trainable_variables
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        self.loss_tracker.update_state(loss)
        return {"loss": self.loss_tracker.result()}


barlow = BarlowModel()
barlow.compile(optimizer=keras.optimizers.SGD(0.002, momentum=0.9), loss=BarlowLoss())
history = barlow.fit(dataset, epochs=2)

result = [*barlow.get_weights(), *map(np.array, history.history.values()), barlow.model.predict(images[:5, :6, :6])]
