"""A denoising diffusion model with a moving average of its network, a test_step and a short sampler."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

rng = np.random.default_rng(0)
BATCH_SIZE, SHAPE = 7, (6, 6, 2)
images = rng.random((44, *SHAPE), dtype="float32")
train_ds = tf.data.Dataset.from_tensor_slices(images[:30]).cache().shuffle(30).batch(BATCH_SIZE, drop_remainder=True)
val_ds = tf.data.Dataset.from_tensor_slices(images[30:]).batch(BATCH_SIZE, drop_remainder=True)


@keras.saving.register_keras_serializable()
def sinusoidal_embedding(x):
    return ops.concatenate([ops.sin(6 * x), ops.cos(6 * x)], axis=3)


def get_network():
    noisy, variances = keras.Input(SHAPE), keras.Input((1, 1, 1))
    e = layers.Lambda(sinusoidal_embedding, output_shape=(1, 1, 2))(variances)
    h = layers.Concatenate()([layers.Conv2D(4, 1)(noisy), layers.UpSampling2D(6)(e)])
    h = layers.Conv2D(4, 3, padding="same", activation="swish")(layers.BatchNormalization(center=False, scale=False)(h))
    return keras.Model([noisy, variances], layers.Conv2D(2, 1, kernel_initializer="zeros")(h))


class DiffusionModel(keras.Model):
    def __init__(self):
        super().__init__()
        self.normalizer, self.network = layers.Normalization(), get_network()
        self.ema_network = keras.models.clone_model(self.network)
        self.tracker = keras.metrics.Mean(name="n_loss")

    @property
    def metrics(self):
        return [self.tracker]

    def noise_loss(self, images, training):
        noises = keras.random.normal((BATCH_SIZE, *SHAPE))
        angles = keras.random.uniform((BATCH_SIZE, 1, 1, 1), 0.3, 1.5)
        noisy = ops.cos(angles) * self.normalizer(images) + ops.sin(angles) * noises
        network = self.network if training else self.ema_network
        return self.loss(noises, network([noisy, ops.sin(angles) ** 2], training=training))

    def train_step(self, images):
        with tf.GradientTape() as tape:
            loss = self.noise_loss(images, training=True)
        weights = self.network.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        for weight, ema_weight in zip(self.network.weights, self.ema_network.weights, strict=True):
            ema_weight.assign(0.9 * ema_weight + 0.1 * weight)
        self.tracker.update_state(loss)
        return {m.name: m.result() for m in self.metrics}

    def test_step(self, images):
        self.tracker.update_state(self.noise_loss(images, training=False))
        return {m.name: m.result() for m in self.metrics}


model = DiffusionModel()
model.compile(keras.optimizers.SGD(2e-4, momentum=0.9, weight_decay=1e-4), loss=keras.losses.mean_squared_error)
model.normalizer.adapt(train_ds)
history = model.fit(train_ds, epochs=2, validation_data=val_ds)

sample = rng.normal(size=(5, *SHAPE)).astype("float32")
for now, then in ((1.0, 0.6), (0.6, 0.3)):
    noise = model.ema_network.predict([sample, np.full((5, 1, 1, 1), np.sin(now) ** 2)], verbose=0)
    sample = np.cos(then) * (sample - np.sin(now) * noise) / np.cos(now) + np.sin(then) * noise

result = [*model.get_weights(), *map(np.array, history.history.values()), sample]
