"""A siamese network with a triplet loss, run eagerly so that the step can look at its own values."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

rng = np.random.default_rng(0)
anchors = rng.random((33, 6, 6, 3), dtype="float32")
positives = anchors + rng.normal(0, 0.3, anchors.shape).astype("float32")
triplets = tf.data.Dataset.zip(
    tuple(map(tf.data.Dataset.from_tensor_slices, (anchors, positives, anchors[::-1] * 0.9)))
)
triplets = triplets.shuffle(33, reshuffle_each_iteration=False)
train_ds, val_ds = triplets.take(26).batch(7), triplets.skip(26).batch(7)


class DistanceLayer(layers.Layer):
    def call(self, anchor, positive, negative):
        return ops.sum(tf.square(anchor - positive), -1), ops.sum(tf.square(anchor - negative), -1)


class SiameseModel(keras.Model):
    def __init__(self, network, margin=0.5):
        super().__init__()
        self.network, self.margin = network, margin
        self.loss_tracker = keras.metrics.Mean(name="loss")

    def triplet_loss(self, data):
        near, far = self.network(list(data))
        return tf.maximum(near - far + self.margin, 0.0)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.triplet_loss(data)
        weights = self.network.trainable_weights
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        self.loss_tracker.update_state(loss)
        return {"loss": self.loss_tracker.result(), "hard": float((loss.numpy() > 0).mean())}

    def test_step(self, data):
        self.loss_tracker.update_state(self.triplet_loss(data))
        return {"loss": self.loss_tracker.result()}

    @property
    def metrics(self):
        return [self.loss_tracker]


stack = [layers.Conv2D(3, 3, activation="relu"), layers.Flatten(), layers.BatchNormalization(), layers.Dense(4)]
embedding = keras.Sequential([keras.Input((6, 6, 3)), *stack], name="embedding")
inputs = [keras.Input((6, 6, 3), name=name) for name in ("anchor", "positive", "negative")]
model = SiameseModel(keras.Model(inputs, DistanceLayer()(*(embedding(image) for image in inputs))))

model.compile(optimizer=keras.optimizers.SGD(0.005, momentum=0.9), run_eagerly=True)
history = model.fit(train_ds, epochs=2, validation_data=val_ds)

result = [
    *embedding.get_weights(),
    *map(np.array, history.history.values()),
    model.evaluate(val_ds),
    embedding(anchors[:3]).numpy(),
]
