"""A vector-quantised autoencoder whose codebook follows moving averages of the batch's encodings."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(0)
images = rng.random((40, 8, 8, 1), dtype="float32") - 0.5
variance = float(np.var(images))


class VectorQuantizer(layers.Layer):
    def __init__(self, codes, width, decay=0.9):
        super().__init__()
        self.codes, self.width, self.decay = codes, width, decay
        start = keras.initializers.RandomUniform(-0.5, 0.5)
        self.codebook = self.add_weight(shape=(width, codes), initializer=start, trainable=False)
        self.counts = self.add_weight(shape=(codes,), initializer="ones", trainable=False)
        self.sums = self.add_weight(shape=(width, codes), initializer=start, trainable=False)

    def call(self, x, training=False):
        flat = tf.reshape(x, [-1, self.width])
        distances = tf.reduce_sum(flat**2, 1, keepdims=True) + tf.reduce_sum(self.codebook**2, 0)
        chosen = tf.one_hot(tf.argmin(distances - 2 * tf.matmul(flat, self.codebook), axis=1), self.codes)
        quantized = tf.reshape(tf.matmul(chosen, self.codebook, transpose_b=True), tf.shape(x))
        if training:
            self.counts.assign(self.decay * self.counts + (1 - self.decay) * tf.reduce_sum(chosen, 0))
            self.sums.assign(self.decay * self.sums + (1 - self.decay) * tf.matmul(flat, chosen, transpose_a=True))
            self.codebook.assign(self.sums / (self.counts + 1e-5))
        self.add_loss(0.25 * tf.reduce_mean((tf.stop_gradient(quantized) - x) ** 2))
        return x + tf.stop_gradient(quantized - x)


class Trainer(keras.Model):
    def __init__(self, vqvae):
        super().__init__()
        self.vqvae = vqvae
        self.tracker = keras.metrics.Mean(name="total_loss")

    def train_step(self, x):
        with tf.GradientTape() as tape:
            reconstructions = self.vqvae(x, training=True)
            loss = tf.reduce_mean((x - reconstructions) ** 2) / variance + sum(self.vqvae.losses)
        weights = self.vqvae.trainable_variables
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        self.tracker.update_state(loss)
        return {"loss": self.tracker.result()}


inputs = keras.Input((8, 8, 1))
h = layers.Conv2D(3, 1)(layers.Conv2D(4, 3, strides=4, padding="same", activation="tanh")(inputs))
vqvae = keras.Model(inputs, layers.Conv2DTranspose(1, 4, strides=4)(VectorQuantizer(5, 3)(h)))

trainer = Trainer(vqvae)
trainer.compile(optimizer=keras.optimizers.Adam(0.005, epsilon=1e-3))
history = trainer.fit(images, epochs=2, batch_size=11)

result = [*vqvae.get_weights(), *map(np.array, history.history.values()), vqvae.predict(images[:5])]
