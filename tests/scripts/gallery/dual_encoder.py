"""Match images with captions by two encoders and soft targets, standardising each image in tf.map_fn."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(0)
pairs = {"image": rng.random((47, 6, 6, 3), dtype="float32"), "caption": rng.integers(0, 20, (47, 5))}
dataset = tf.data.Dataset.from_tensor_slices(pairs)


class Standardize(layers.Layer):
    def call(self, images):
        return tf.map_fn(tf.image.per_image_standardization, images)


class DualEncoder(keras.Model):
    def __init__(self, text_encoder, vision_encoder, temperature):
        super().__init__()
        self.text_encoder, self.vision_encoder, self.temperature = text_encoder, vision_encoder, temperature
        self.loss_tracker = keras.metrics.Mean(name="loss")

    @property
    def metrics(self):
        return [self.loss_tracker]

    def call(self, features, training=False):
        captions = self.text_encoder(features["caption"], training=training)
        return captions, self.vision_encoder(features["image"], training=training)

    def matching_loss(self, captions, images):
        logits = tf.matmul(captions, images, transpose_b=True) / self.temperature
        alike = tf.matmul(captions, captions, transpose_b=True) + tf.matmul(images, images, transpose_b=True)
        targets = keras.activations.softmax(alike / (2 * self.temperature))
        by_caption = keras.losses.categorical_crossentropy(targets, logits, from_logits=True)
        by_image = keras.losses.categorical_crossentropy(tf.transpose(targets), tf.transpose(logits), from_logits=True)
        return (by_caption + by_image) / 2

    def train_step(self, features):
        with tf.GradientTape() as tape:
            loss = self.matching_loss(*self(features, training=True))
        gradients = tape.gradient(loss, self.trainable_variables)
        self.optimizer.apply_gradients(zip(gradients, self.trainable_variables, strict=True))
        self.loss_tracker.update_state(loss)
        return {"loss": self.loss_tracker.result()}

    def test_step(self, features):
        self.loss_tracker.update_state(self.matching_loss(*self(features, training=False)))
        return {"loss": self.loss_tracker.result()}


text_stack = [layers.Embedding(20, 6), layers.GlobalAveragePooling1D(), layers.Dense(6), layers.LayerNormalization()]
text_encoder = keras.Sequential([keras.Input((5,), dtype="int64"), *text_stack])
vision_stack = [Standardize(), layers.Flatten(), layers.Dense(6), layers.Dropout(0.1), layers.LayerNormalization()]
vision_encoder = keras.Sequential([keras.Input((6, 6, 3)), *vision_stack])

model = DualEncoder(text_encoder, vision_encoder, temperature=2.0)
model.compile(optimizer=keras.optimizers.AdamW(0.003, weight_decay=0.001, epsilon=1e-3))
history = model.fit(dataset.take(40).shuffle(40).batch(11), epochs=2, validation_data=dataset.skip(40).batch(11))

embeddings = vision_encoder.predict(dataset.map(lambda pair: pair["image"]).batch(13))
result = [*model.get_weights(), *map(np.array, history.history.values()), embeddings]
