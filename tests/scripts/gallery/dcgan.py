"""A DCGAN whose discriminator sees fake and real images in one batch, with noise on the labels."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

rng = np.random.default_rng(0)
LATENT = 5
dataset = tf.data.Dataset.from_tensor_slices(rng.random((40, 8, 8, 1), dtype="float32")).shuffle(40).batch(11)

critic_layers = [layers.Conv2D(4, 4, strides=2), layers.LeakyReLU(0.2), layers.Flatten(), layers.Dropout(0.2)]
discriminator = keras.Sequential([keras.Input((8, 8, 1)), *critic_layers, layers.Dense(1, activation="sigmoid")])
generator = keras.Sequential([keras.Input((LATENT,)), layers.Dense(4 * 4 * 3), layers.Reshape((4, 4, 3))])
generator.add(layers.Conv2DTranspose(1, 4, strides=2, padding="same", activation="sigmoid"))


class GAN(keras.Model):
    def __init__(self, discriminator, generator):
        super().__init__()
        self.discriminator, self.generator = discriminator, generator
        self.seed_generator = keras.random.SeedGenerator(1337)

    def compile(self, d_optimizer, g_optimizer, loss_fn):
        super().compile()
        self.d_optimizer, self.g_optimizer, self.loss_fn = d_optimizer, g_optimizer, loss_fn
        self.d_metric, self.g_metric = keras.metrics.Mean(name="d_loss"), keras.metrics.Mean(name="g_loss")

    @property
    def metrics(self):
        return [self.d_metric, self.g_metric]

    def train_step(self, real):
        size = ops.shape(real)[0]
        fake = self.generator(keras.random.normal((size, LATENT), seed=self.seed_generator))
        labels = ops.concatenate([ops.ones((size, 1)), ops.zeros((size, 1))], axis=0)
        labels += 0.05 * tf.random.uniform(tf.shape(labels))
        with tf.GradientTape() as tape:
            d_loss = self.loss_fn(labels, self.discriminator(ops.concatenate([fake, real], axis=0)))
        weights = self.discriminator.trainable_weights
        self.d_optimizer.apply_gradients(zip(tape.gradient(d_loss, weights), weights, strict=True))

        noise = keras.random.normal((size, LATENT), seed=self.seed_generator)
        with tf.GradientTape() as tape:
            g_loss = self.loss_fn(ops.zeros((size, 1)), self.discriminator(self.generator(noise)))
        weights = self.generator.trainable_weights
        self.g_optimizer.apply_gradients(zip(tape.gradient(g_loss, weights), weights, strict=True))

        self.d_metric.update_state(d_loss)
        self.g_metric.update_state(g_loss)
        return {"d_loss": self.d_metric.result(), "g_loss": self.g_metric.result()}


class Monitor(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        samples.append(self.model.generator(keras.random.normal((3, LATENT), seed=42)).numpy())
        np.save(f"generated_{epoch}.npy", samples[-1])


samples = []
gan = GAN(discriminator, generator)
gan.compile(
    keras.optimizers.Adam(0.003, epsilon=1e-3),
    keras.optimizers.Adam(0.003, epsilon=1e-3),
    keras.losses.BinaryCrossentropy(),
)
history = gan.fit(dataset, epochs=2, callbacks=[Monitor()])

result = [*generator.get_weights(), *discriminator.get_weights(), *map(np.array, history.history.values()), *samples]
