"""A vision transformer that learns from a convnet teacher, through an overridden compute_loss."""

import keras
import numpy as np
from keras import layers, ops

rng = np.random.default_rng(0)
x = rng.random((40, 8, 8, 3), dtype="float32")
y = rng.integers(0, 5, (40, 1))


class Patches(layers.Layer):
    def call(self, images):
        patches = ops.image.extract_patches(images, size=4)
        return ops.reshape(patches, (ops.shape(images)[0], 4, 4 * 4 * 3))


class PatchEncoder(layers.Layer):
    def __init__(self):
        super().__init__()
        self.projection = layers.Dense(8)
        self.position_embedding = layers.Embedding(4, 8)

    def call(self, patches):
        positions = ops.expand_dims(ops.arange(0, 4), axis=0)
        return self.projection(patches) + self.position_embedding(positions)


class Distiller(keras.Model):
    def __init__(self, student, teacher):
        super().__init__()
        self.student, self.teacher = student, teacher
        self.student_loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        self.distillation_loss = keras.losses.KLDivergence()

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, allow_empty=False):
        soft_targets = ops.softmax(self.teacher(x, training=False) / 3, axis=1)
        distillation = self.distillation_loss(soft_targets, ops.softmax(y_pred / 3, axis=1)) * 3**2
        return 0.1 * self.student_loss(y, y_pred) + 0.9 * distillation

    def call(self, x):
        return self.student(x)


teacher = keras.Sequential([keras.Input((8, 8, 3)), layers.Conv2D(4, 3, strides=2), layers.Flatten(), layers.Dense(5)])
teacher.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), keras.losses.SparseCategoricalCrossentropy(from_logits=True))
teacher.fit(x, y, batch_size=23, epochs=1)
teacher.trainable = False

inputs = keras.Input((8, 8, 3))
encoded = PatchEncoder()(Patches()(inputs))
normed = layers.LayerNormalization(epsilon=1e-6)(encoded)
h = layers.Add()([layers.MultiHeadAttention(2, 4, dropout=0.1)(normed, normed), encoded])
h = layers.Add()([layers.Dense(8, activation=keras.activations.gelu)(h), h])
student = keras.Model(inputs, layers.Dense(5)(layers.Dropout(0.2)(layers.Flatten()(h))))

distiller = Distiller(student, teacher)
optimizer = keras.optimizers.AdamW(0.005, weight_decay=1e-4, epsilon=1e-3)
distiller.compile(optimizer, metrics=[keras.metrics.SparseTopKCategoricalAccuracy(2, name="top-2")])
history = distiller.fit(x, y, batch_size=11, epochs=2)

result = [*distiller.get_weights(), *map(np.array, history.history.values()), *distiller.evaluate(x, y)]
