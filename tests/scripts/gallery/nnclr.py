"""Contrastive learning whose positives are nearest neighbours from a queue of earlier projections."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

rng = np.random.default_rng(0)
QUEUE, WIDTH = 23, 6
images = rng.normal(size=(40, 6, 6, 3)).astype("float32")


class NNCLR(keras.Model):
    def __init__(self, temperature):
        super().__init__()
        self.temperature = temperature
        self.augmenter = keras.Sequential([layers.RandomFlip("horizontal"), layers.RandomTranslation(0.2, 0.2)])
        stack = [layers.Conv2D(4, 3, activation="relu"), layers.Flatten(), layers.Dense(WIDTH)]
        self.encoder = keras.Sequential([keras.Input((6, 6, 3)), *stack])
        self.queue = keras.Variable(ops.normalize(keras.random.normal((QUEUE, WIDTH)), axis=1), trainable=False)

    def nearest_neighbour(self, projections):
        similarities = ops.matmul(projections, ops.transpose(self.queue))
        neighbours = ops.take(self.queue, ops.argmax(similarities, axis=1), axis=0)
        return projections + ops.stop_gradient(neighbours - projections)

    def contrastive_loss(self, one, two):
        one, two = ops.normalize(one, axis=1), ops.normalize(two, axis=1)
        forward = ops.matmul(self.nearest_neighbour(one), ops.transpose(two)) / self.temperature
        backward = ops.matmul(self.nearest_neighbour(two), ops.transpose(one)) / self.temperature
        batch_size = ops.shape(one)[0]
        labels = ops.concatenate([ops.arange(batch_size)] * 4, axis=0)
        logits = ops.concatenate([forward, ops.transpose(forward), backward, ops.transpose(backward)], axis=0)
        self.queue.assign(ops.concatenate([one, self.queue[:-batch_size]], axis=0))
        return keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)

    def train_step(self, images):
        one, two = self.augmenter(images, training=True), self.augmenter(images, training=True)
        with tf.GradientTape() as tape:
            loss = self.contrastive_loss(self.encoder(one), self.encoder(two))
        weights = self.encoder.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        return {"c_loss": ops.mean(loss)}


model = NNCLR(temperature=0.3)
model.compile(optimizer=keras.optimizers.Adam(0.003, epsilon=1e-3), jit_compile=False)
history = model.fit(tf.data.Dataset.from_tensor_slices(images).shuffle(40).batch(11), epochs=2)

result = [
    *model.encoder.get_weights(),
    model.queue.numpy(),
    *map(np.array, history.history.values()),
    model.encoder.predict(images[:5]),
]
