"""Semi-supervised training on 10 labelled rows zipped with 25 unlabelled ones, with aligned pseudo-labels."""

import math

import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(0)
source_x = rng.random((37, 6, 6, 1), dtype="float32")
source_y = keras.utils.to_categorical(rng.integers(0, 3, 37), 3).astype("float32")
target_x = rng.random((92, 6, 6, 1), dtype="float32")


class AdaMatch(keras.Model):
    def __init__(self, model, total_steps):
        super().__init__()
        self.model, self.total_steps = model, total_steps
        self.current_step = tf.Variable(0.0, trainable=False)
        self.loss_tracker = keras.metrics.Mean(name="loss")

    @property
    def metrics(self):
        return [self.loss_tracker]

    def train_step(self, data):
        (source, labels), weak = data
        strong = tf.nn.dropout(weak, 0.2)
        sources = tf.shape(source)[0]
        with tf.GradientTape() as tape:
            combined = self.model(tf.concat([source, weak, strong], 0), training=True)
            alone = self.model(source, training=False)
            mix = tf.random.uniform((sources, 3))
            source_logits = mix * combined[:sources] + (1 - mix) * alone
            weak_logits, strong_logits = tf.split(combined[sources:], 2)

            source_probs, pseudo = tf.nn.softmax(source_logits), tf.nn.softmax(weak_logits)
            pseudo *= tf.reduce_mean(source_probs, 0) / tf.reduce_mean(pseudo, 0)
            pseudo = tf.stop_gradient(pseudo / tf.reduce_sum(pseudo, 1, keepdims=True))
            threshold = 0.9 * tf.reduce_mean(tf.reduce_max(source_probs, -1))
            mask = tf.cast(tf.reduce_max(pseudo, -1) >= threshold, tf.float32)

            source_loss = keras.losses.CategoricalCrossentropy(from_logits=True)(labels, source_logits)
            target_loss = keras.losses.categorical_crossentropy(pseudo, strong_logits, from_logits=True)
            mu = 0.5 - tf.cos(tf.minimum(math.pi, 2 * math.pi * self.current_step / self.total_steps)) / 2
            loss = source_loss + mu * tf.reduce_mean(target_loss * mask)
        self.optimizer.apply(tape.gradient(loss, self.model.trainable_weights), self.model.trainable_weights)
        self.current_step.assign_add(1.0)
        self.loss_tracker.update_state(loss)
        return {"loss": self.loss_tracker.result()}


stack = [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.LeakyReLU(0.1), layers.Flatten(), layers.Dense(3)]
network = keras.Sequential([keras.Input((6, 6, 1)), *stack])
labelled = tf.data.Dataset.from_tensor_slices((source_x, source_y)).shuffle(37).batch(10)
unlabelled = tf.data.Dataset.from_tensor_slices(target_x).shuffle(92).batch(25)

trainer = AdaMatch(network, total_steps=8)
trainer.compile(optimizer=keras.optimizers.SGD(0.03, momentum=0.9))
history = trainer.fit(tf.data.Dataset.zip((labelled, unlabelled)), epochs=2)

result = [*network.get_weights(), *map(np.array, history.history.values()), network.predict(target_x[:7])]
