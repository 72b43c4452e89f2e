"""Density estimation on two moons with affine coupling layers."""

import math

import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(0)
angles = rng.uniform(0, 2 * np.pi, 57)
moons = np.stack([np.cos(angles) + (angles > np.pi), np.sin(angles)], 1) + rng.normal(0, 0.05, (57, 2))
norm = layers.Normalization()
norm.adapt(moons)
data = norm(moons)


def coupling():
    inputs = keras.Input((2,))
    h = layers.Dense(6, activation="relu", kernel_regularizer=keras.regularizers.l2(0.01))(inputs)
    return keras.Model(inputs, [layers.Dense(2, activation="tanh")(h), layers.Dense(2)(h)])


class RealNVP(keras.Model):
    def __init__(self, depth):
        super().__init__()
        self.masks = np.array([[0, 1], [1, 0]] * (depth // 2), dtype="float32")
        self.couplings = [coupling() for _ in range(depth)]
        self.loss_tracker = keras.metrics.Mean(name="loss")

    @property
    def metrics(self):
        return [self.loss_tracker]

    def call(self, x, training=True):
        log_det, direction = 0, -1 if training else 1
        for i in range(len(self.couplings))[::direction]:
            kept, changed = x * self.masks[i], 1 - self.masks[i]
            s, t = self.couplings[i](kept)
            s, t = s * changed, t * changed
            x = kept + changed * ((x - t) * tf.exp(-s) if training else x * tf.exp(s) + t)
            log_det += direction * tf.reduce_sum(s, [1])
        return x, log_det

    def log_loss(self, x):
        z, log_det = self(x, training=True)
        return -tf.reduce_mean(-0.5 * tf.reduce_sum(z**2, 1) - math.log(2 * math.pi) + log_det)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.log_loss(data)
        gradients = tape.gradient(loss, self.trainable_variables)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_variables, strict=True))
        self.loss_tracker.update_state(loss)
        return {"loss": self.loss_tracker.result()}

    def test_step(self, data):
        self.loss_tracker.update_state(self.log_loss(data))
        return {"loss": self.loss_tracker.result()}


model = RealNVP(depth=2)
model.compile(optimizer=keras.optimizers.Adam(0.01, epsilon=1e-3))
history = model.fit(data, batch_size=13, epochs=2, verbose=2, validation_split=0.2)

result = [*model.get_weights(), *map(np.array, history.history.values()), *model.predict(rng.normal(size=(7, 2)))]
