"""A Wasserstein GAN with a gradient penalty, two critic steps a batch, and a batch size fixed in the model."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(0)
BATCH_SIZE, LATENT = 7, 4
images = rng.uniform(-1, 1, (28, 6, 6, 1)).astype("float32")

critic_layers = [layers.Conv2D(4, 3, strides=2, activation="tanh"), layers.Dropout(0.2), layers.Flatten()]
critic = keras.Sequential([keras.Input((6, 6, 1)), *critic_layers, layers.Dense(1)])
generator = keras.Sequential([keras.Input((LATENT,)), layers.Dense(18, use_bias=False), layers.BatchNormalization()])
for layer in (layers.Reshape((3, 3, 2)), layers.UpSampling2D(), layers.Conv2D(1, 3, padding="same", activation="tanh")):
    generator.add(layer)


class WGAN(keras.Model):
    def __init__(self, critic, generator, batch_size):
        super().__init__()
        self.critic, self.generator, self.batch_size = critic, generator, batch_size

    def compile(self, d_optimizer, g_optimizer):
        super().compile()
        self.d_optimizer, self.g_optimizer = d_optimizer, g_optimizer

    def gradient_penalty(self, real, fake):
        between = real + tf.random.uniform([self.batch_size, 1, 1, 1]) * (fake - real)
        with tf.GradientTape() as tape:
            tape.watch(between)
            scores = self.critic(between, training=True)
        slopes = tf.sqrt(tf.reduce_sum(tf.square(tape.gradient(scores, [between])[0]), axis=[1, 2, 3]))
        return tf.reduce_mean((slopes - 1.0) ** 2)

    def train_step(self, real):
        if isinstance(real, tuple):
            real = real[0]
        for _ in range(2):
            with tf.GradientTape() as tape:
                fake = self.generator(tf.random.normal((self.batch_size, LATENT)), training=True)
                fake_score = tf.reduce_mean(self.critic(fake, training=True))
                real_score = tf.reduce_mean(self.critic(real, training=True))
                d_loss = fake_score - real_score + 10.0 * self.gradient_penalty(real, fake)
            weights = self.critic.trainable_variables
            self.d_optimizer.apply_gradients(zip(tape.gradient(d_loss, weights), weights, strict=True))

        with tf.GradientTape() as tape:
            fake = self.generator(tf.random.normal((self.batch_size, LATENT)), training=True)
            g_loss = -tf.reduce_mean(self.critic(fake, training=True))
        weights = self.generator.trainable_variables
        self.g_optimizer.apply_gradients(zip(tape.gradient(g_loss, weights), weights, strict=True))
        return {"d_loss": d_loss, "g_loss": g_loss}


wgan = WGAN(critic, generator, BATCH_SIZE)
wgan.compile(*(keras.optimizers.Adam(0.002, beta_1=0.5, beta_2=0.9, epsilon=1e-3) for _ in range(2)))
history = wgan.fit(images, batch_size=BATCH_SIZE, epochs=2)

samples = generator.predict(rng.normal(size=(5, LATENT)))
result = [*generator.get_weights(), *critic.get_weights(), *map(np.array, history.history.values()), samples]
