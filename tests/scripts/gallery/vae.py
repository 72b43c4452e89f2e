"""A convolutional variational autoencoder with a sampling layer and its own train_step."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

rng = np.random.default_rng(0)
digits = (rng.random((40, 8, 8, 1)) > 0.6).astype("float32")


class Sampling(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.seed_generator = keras.random.SeedGenerator(1337)

    def call(self, inputs):
        mean, log_var = inputs
        epsilon = keras.random.normal((ops.shape(mean)[0], ops.shape(mean)[1]), seed=self.seed_generator)
        return mean + ops.exp(0.5 * log_var) * epsilon


class VAE(keras.Model):
    def __init__(self, encoder, decoder):
        super().__init__()
        self.encoder, self.decoder = encoder, decoder
        self.trackers = [keras.metrics.Mean(name=name) for name in ("total_loss", "reconstruction_loss", "kl_loss")]

    @property
    def metrics(self):
        return self.trackers

    def train_step(self, data):
        with tf.GradientTape() as tape:
            mean, log_var, z = self.encoder(data)
            reconstruction = ops.mean(ops.sum(keras.losses.binary_crossentropy(data, self.decoder(z)), axis=(1, 2)))
            kl = ops.mean(ops.sum(-0.5 * (1 + log_var - ops.square(mean) - ops.exp(log_var)), axis=1))
            total = reconstruction + kl
        gradients = tape.gradient(total, self.trainable_weights)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_weights, strict=True))
        for tracker, value in zip(self.trackers, (total, reconstruction, kl), strict=True):
            tracker.update_state(value)
        return {tracker.name: tracker.result() for tracker in self.trackers}


inputs = keras.Input((8, 8, 1))
h = layers.Flatten()(layers.Conv2D(4, 3, strides=2, padding="same", activation="relu")(inputs))
z_mean, z_log_var = layers.Dense(2, name="z_mean")(h), layers.Dense(2, name="z_log_var")(h)
encoder = keras.Model(inputs, [z_mean, z_log_var, Sampling()([z_mean, z_log_var])], name="encoder")

latents = keras.Input((2,))
h = layers.Reshape((4, 4, 2))(layers.Dense(32, activation="relu")(latents))
decoder = keras.Model(latents, layers.Conv2DTranspose(1, 3, strides=2, padding="same", activation="sigmoid")(h))

vae = VAE(encoder, decoder)
vae.compile(optimizer=keras.optimizers.Adam(0.005, epsilon=1e-3))
history = vae.fit(digits, epochs=2, batch_size=13)

codes = encoder.predict(digits[:7], verbose=0)
result = [
    *vae.get_weights(),
    *map(np.array, history.history.values()),
    *codes,
    decoder.predict(np.array([[0.5, -0.5]])),
]
