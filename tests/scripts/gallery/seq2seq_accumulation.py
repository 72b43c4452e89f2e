"""A GRU encoder and decoder that reverse digits, with gradients accumulated over two steps by tf.cond."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(0)
source = rng.integers(2, 10, (40, 5))
target = np.hstack([np.ones((40, 1), "int64"), source[:, ::-1]])
encoder_data, decoder_data = np.eye(10, dtype="float32")[source], np.eye(10, dtype="float32")[target]


class AccumulatingModel(keras.Model):
    def __init__(self, *args, every, **kwargs):
        super().__init__(*args, **kwargs)
        self.every = every
        self.count = tf.Variable(0, trainable=False)
        self.sums = [tf.Variable(tf.zeros(v.shape), trainable=False) for v in self.trainable_variables]

    def train_step(self, data):
        x, y = data
        self.count.assign_add(1)
        with tf.GradientTape() as tape:
            y_pred = self(x, training=True)
            loss = self.compute_loss(x, y, y_pred)
        for total, gradient in zip(self.sums, tape.gradient(loss, self.trainable_variables), strict=True):
            total.assign_add(gradient / self.every)
        tf.cond(tf.equal(self.count, self.every), self.apply_sums, lambda: None)
        self.metrics[0].update_state(loss)
        return self.compute_metrics(x, y, y_pred)

    def apply_sums(self):
        self.optimizer.apply([total.read_value() for total in self.sums], self.trainable_variables)
        self.count.assign(0)
        for total in self.sums:
            total.assign(tf.zeros_like(total))


encoder_inputs, decoder_inputs = keras.Input((None, 10)), keras.Input((None, 10))
_, state = layers.GRU(6, return_state=True)(encoder_inputs)
decoded = layers.GRU(6, return_sequences=True)(decoder_inputs, initial_state=state)
outputs = layers.Dense(10, activation="softmax")(decoded)
model = AccumulatingModel([encoder_inputs, decoder_inputs], outputs, every=2)

model.compile(keras.optimizers.SGD(0.2, momentum=0.9), "categorical_crossentropy", metrics=["accuracy"])
model.optimizer.build(model.trainable_variables)
history = model.fit([encoder_data, decoder_data[:, :-1]], decoder_data[:, 1:], batch_size=11, epochs=2)

encoder = keras.Model(encoder_inputs, state)
result = [*model.get_weights(), *map(np.array, history.history.values()), encoder.predict(encoder_data[:5])]
