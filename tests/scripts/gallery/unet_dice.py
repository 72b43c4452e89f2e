"""A U-Net fed by a PyDataset, with a Dice loss over the whole batch and the mean IoU."""

import math

import keras
import numpy as np
from keras import layers, ops

rng = np.random.default_rng(0)
images = rng.random((38, 8, 8, 3), dtype="float32")
masks = (images.mean(-1, keepdims=True) > rng.uniform(0.3, 0.7, (38, 1, 1, 1))).astype("float32")


class Pets(keras.utils.PyDataset):
    def __init__(self, images, masks, batch_size, **kwargs):
        super().__init__(**kwargs)
        self.images, self.masks, self.batch_size = images, masks, batch_size

    def __len__(self):
        return math.ceil(len(self.images) / self.batch_size)

    def __getitem__(self, index):
        rows = slice(index * self.batch_size, (index + 1) * self.batch_size)
        return self.images[rows], self.masks[rows]


def dice_coefficient(y_true, y_pred):
    y_true, y_pred = ops.reshape(y_true, [-1]), ops.reshape(y_pred, [-1])
    return (2.0 * ops.sum(y_true * y_pred) + 1.0) / (ops.sum(y_true) + ops.sum(y_pred) + 1.0)


def dice_loss(y_true, y_pred):
    return 1.0 - dice_coefficient(y_true, y_pred)


inputs = keras.Input((8, 8, 3))
skip = layers.Conv2D(4, 3, padding="same", activation="relu")(inputs)
h = layers.SeparableConv2D(8, 3, padding="same", use_bias=False)(layers.MaxPooling2D()(skip))
h = layers.SpatialDropout2D(0.1)(layers.ReLU()(layers.BatchNormalization()(h)))
h = layers.concatenate([layers.Conv2DTranspose(4, 2, strides=2)(h), skip])
model = keras.Model(inputs, layers.Conv2D(1, 1, activation="sigmoid")(h))

model.compile(
    keras.optimizers.Adam(0.01, epsilon=1e-3), dice_loss, metrics=[dice_coefficient, keras.metrics.BinaryIoU()]
)
validation = Pets(images[26:], masks[26:], 7)
history = model.fit(Pets(images[:26], masks[:26], 7), validation_data=validation, epochs=2)

result = [*model.get_weights(), *map(np.array, history.history.values()), model.predict(validation)]
