"""Sharpness-aware minimisation: climb along the gradient, then descend with the gradient found there."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(0)
x = rng.random((35, 8, 8, 3), dtype="float32")
y = rng.integers(0, 4, 35)


class SAMModel(keras.Model):
    def __init__(self, network, rho=0.05):
        super().__init__()
        self.network, self.rho = network, rho

    def call(self, images, training=False):
        return self.network(images, training=training)

    def train_step(self, data):
        images, labels = data
        variables = self.network.trainable_variables
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=labels, y_pred=self(images, training=True))
        gradients = tape.gradient(loss, variables)
        scale = self.rho / (tf.norm(tf.stack([tf.norm(g) for g in gradients])) + 1e-12)
        climbs = [g * scale for g in gradients]
        for variable, climb in zip(variables, climbs, strict=True):
            variable.assign_add(climb)

        with tf.GradientTape() as tape:
            predictions = self(images, training=True)
            sam_loss = self.compute_loss(y=labels, y_pred=predictions)
        gradients, _ = tf.clip_by_global_norm(tape.gradient(sam_loss, variables), 1.0)
        for variable, climb in zip(variables, climbs, strict=True):
            variable.assign_sub(climb)
        self.optimizer.apply_gradients(zip(gradients, variables, strict=True))

        for metric in self.metrics:
            if metric.name == "loss":
                metric.update_state(loss)
            else:
                metric.update_state(labels, predictions)
        return {m.name: m.result() for m in self.metrics}


inputs = keras.Input((8, 8, 3))
stem = layers.Conv2D(4, 3, padding="same", kernel_regularizer=keras.regularizers.L2(1e-3))(inputs)
h = layers.Conv2D(4, 3, padding="same")(layers.ReLU()(layers.BatchNormalization()(stem)))
h = layers.Flatten()(layers.AveragePooling2D(4)(layers.add([stem, h])))
model = SAMModel(keras.Model(inputs, layers.Dense(4, activation="softmax")(h)))

schedule = keras.optimizers.schedules.CosineDecay(0.1, decay_steps=8)
model.compile(keras.optimizers.SGD(schedule, momentum=0.9), "sparse_categorical_crossentropy", metrics=["accuracy"])
history = model.fit(tf.data.Dataset.from_tensor_slices((x, y)).shuffle(35).batch(11), epochs=2)

result = [*model.get_weights(), *map(np.array, history.history.values()), *model.evaluate(x, y)]
