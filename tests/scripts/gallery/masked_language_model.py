"""A BERT-like model that predicts tokens at masked positions, and scores only the real ones."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

rng = np.random.default_rng(0)
VOCAB, LENGTH, MASK_ID = 19, 8, 18
ids = rng.integers(1, MASK_ID, (40, LENGTH)).astype("int32")
positions = np.argsort(rng.random((40, LENGTH)), axis=1)[:, :3].astype("int32")
targets = np.take_along_axis(ids, positions, axis=1)
weights = (np.arange(3) < rng.integers(1, 4, (40, 1))).astype("float32")
np.put_along_axis(ids, positions, np.where(weights > 0, MASK_ID, targets), axis=1)

loss_fn = keras.losses.SparseCategoricalCrossentropy(from_logits=True, reduction=None)
loss_tracker = keras.metrics.Mean(name="loss")


class MaskedLanguageModel(keras.Model):
    def train_step(self, inputs):
        features, labels, sample_weight = inputs
        with tf.GradientTape() as tape:
            logits = self(features, training=True)
            real = sample_weight > 0
            losses = loss_fn(tf.boolean_mask(labels, real), tf.boolean_mask(logits, real))
            loss = tf.reduce_mean(losses)
        gradients = tape.gradient(loss, self.trainable_variables)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_variables, strict=True))
        loss_tracker.update_state(losses)
        return {"loss": loss_tracker.result()}

    @property
    def metrics(self):
        return [loss_tracker]


token_ids = keras.Input((LENGTH,), dtype="int32", name="token_ids")
mask_positions = keras.Input((3,), dtype="int32", name="mask_positions")
angles = np.arange(LENGTH)[:, None] / 100 ** (np.arange(4) / 4)
h = layers.Embedding(VOCAB, 8)(token_ids) + np.hstack([np.sin(angles), np.cos(angles)]).astype("float32")
attended = layers.Dropout(0.1)(layers.MultiHeadAttention(num_heads=2, key_dim=4)(h, h, h))
h = layers.LayerNormalization(epsilon=1e-6)(h + attended)
picked = ops.take_along_axis(h, ops.expand_dims(mask_positions, -1), axis=1)
model = MaskedLanguageModel({"token_ids": token_ids, "mask_positions": mask_positions}, layers.Dense(VOCAB)(picked))
model.compile(optimizer=keras.optimizers.Adam(0.005, epsilon=1e-3))

features = {"token_ids": ids, "mask_positions": positions}
history = model.fit(tf.data.Dataset.from_tensor_slices((features, targets, weights)).shuffle(40).batch(11), epochs=2)

result = [*model.get_weights(), *map(np.array, history.history.values()), model.predict(features, batch_size=17)]
