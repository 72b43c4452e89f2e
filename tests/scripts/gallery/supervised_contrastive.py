"""Pretrain an encoder with a supervised contrastive Loss class, then train a classifier on it, frozen."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(0)
x = rng.normal(2.0, 3.0, (33, 8, 8, 3)).astype("float32")
y = rng.integers(0, 3, (33, 1))


class SupervisedContrastiveLoss(keras.losses.Loss):
    def __init__(self, temperature=1.0, name=None):
        super().__init__(name=name)
        self.temperature = temperature

    def __call__(self, labels, features, sample_weight=None):
        features = tf.math.l2_normalize(features, axis=1)
        logits = tf.matmul(features, tf.transpose(features)) / self.temperature
        labels = tf.reshape(labels, [-1, 1])
        same = tf.cast(tf.equal(labels, tf.transpose(labels)), logits.dtype)
        same /= tf.reduce_sum(same, axis=1, keepdims=True)
        return tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(same, logits))


normalization = layers.Normalization()
normalization.adapt(x)
stack = [normalization, layers.GaussianNoise(0.1), layers.Conv2D(6, 3, activation="relu"), layers.GlobalMaxPooling2D()]
encoder = keras.Sequential([keras.Input((8, 8, 3)), *stack], name="encoder")

inputs = keras.Input((8, 8, 3))
projector = keras.Model(inputs, layers.Dense(5)(encoder(inputs)))
projector.compile(optimizer=keras.optimizers.Adam(0.005, epsilon=1e-3), loss=SupervisedContrastiveLoss(0.2))
pretraining = projector.fit(x=x, y=y, batch_size=13, epochs=2)

for layer in encoder.layers:
    layer.trainable = False
classifier = keras.Model(inputs, layers.Dense(3, activation="softmax")(layers.Dropout(0.3)(encoder(inputs))))
classifier.compile(
    keras.optimizers.Adam(0.01, epsilon=1e-3),
    keras.losses.SparseCategoricalCrossentropy(),
    metrics=["sparse_categorical_accuracy"],
)
history = classifier.fit(x=x, y=y, batch_size=13, epochs=1)

result = [
    *projector.get_weights(),
    *classifier.get_weights(),
    *map(np.array, pretraining.history.values()),
    *map(np.array, history.history.values()),
]
result += classifier.evaluate(x, y, batch_size=13)
