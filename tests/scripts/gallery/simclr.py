"""SimCLR pretraining with a linear probe that trains beside it, on unlabelled and labelled batches."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

rng = np.random.default_rng(0)
unlabelled = tf.data.Dataset.from_tensor_slices(rng.random((46, 8, 8, 3), dtype="float32")).shuffle(46).batch(13)
x, y = rng.random((19, 8, 8, 3), dtype="float32"), rng.integers(0, 3, 19)
labelled = tf.data.Dataset.from_tensor_slices((x, y)).batch(5)


class RandomBrightness(layers.Layer):
    def call(self, images, training=True):
        if training:
            images = tf.clip_by_value(images * tf.random.uniform((tf.shape(images)[0], 1, 1, 3), 0.6, 1.4), 0, 1)
        return images


class ContrastiveModel(keras.Model):
    def __init__(self):
        super().__init__()
        self.augmenter = keras.Sequential([keras.Input((8, 8, 3)), layers.RandomFlip("horizontal"), RandomBrightness()])
        self.encoder = keras.Sequential(
            [keras.Input((8, 8, 3)), layers.Conv2D(4, 3, 2, activation="relu"), layers.Flatten()]
        )
        self.head = keras.Sequential([keras.Input((36,)), layers.Dense(6)])
        self.probe = keras.Sequential([keras.Input((36,)), layers.Dense(3)])

    def compile(self, contrastive_optimizer, probe_optimizer):
        super().compile()
        self.contrastive_optimizer, self.probe_optimizer = contrastive_optimizer, probe_optimizer
        self.c_loss, self.p_loss = keras.metrics.Mean(name="c_loss"), keras.metrics.Mean(name="p_loss")
        self.c_accuracy = keras.metrics.SparseCategoricalAccuracy(name="c_acc")

    @property
    def metrics(self):
        return [self.c_loss, self.c_accuracy, self.p_loss]

    def train_step(self, data):
        unlabelled_images, (labelled_images, labels) = data
        images = ops.concatenate((unlabelled_images, labelled_images), axis=0)
        views = [self.augmenter(images, training=True) for _ in range(2)]
        cross_entropy = keras.losses.sparse_categorical_crossentropy
        with tf.GradientTape() as tape:
            one, two = (ops.normalize(self.head(self.encoder(view, training=True)), axis=1) for view in views)
            similarities = ops.matmul(one, ops.transpose(two)) / 0.2
            own = ops.arange(ops.shape(one)[0])
            loss = (cross_entropy(own, similarities, True) + cross_entropy(own, ops.transpose(similarities), True)) / 2
        weights = self.encoder.trainable_weights + self.head.trainable_weights
        self.contrastive_optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        self.c_loss.update_state(loss)
        self.c_accuracy.update_state(own, similarities)

        with tf.GradientTape() as tape:
            loss = ops.mean(cross_entropy(labels, self.probe(self.encoder(labelled_images, training=False)), True))
        weights = self.probe.trainable_weights
        self.probe_optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        self.p_loss.update_state(loss)
        return {m.name: m.result() for m in self.metrics}


model = ContrastiveModel()
model.compile(keras.optimizers.Adam(0.003, epsilon=1e-3), keras.optimizers.Adam(0.01, epsilon=1e-3))
history = model.fit(tf.data.Dataset.zip((unlabelled, labelled)), epochs=2)

result = [*model.get_weights(), *map(np.array, history.history.values()), model.encoder.predict(x)]
