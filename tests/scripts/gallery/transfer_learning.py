"""Train a new head on a frozen base, then thaw the base and fine-tune in a second fit."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(0)
keras.utils.set_random_seed(1337)
x = rng.integers(0, 256, (39, 10, 10, 3)).astype("uint8")
y = rng.integers(0, 2, 39)

resize = layers.Resizing(8, 8)
dataset = tf.data.Dataset.from_tensor_slices((x, y)).map(lambda image, label: (resize(image), label))
train_ds = dataset.take(27).cache().shuffle(27).batch(11).prefetch(tf.data.AUTOTUNE)
validation_ds = dataset.skip(27).batch(7)


def make_base():
    stack = [layers.Conv2D(4, 3), layers.BatchNormalization(), layers.ReLU(6.0), layers.DepthwiseConv2D(3)]
    return keras.Sequential([keras.Input((8, 8, 3)), *stack])


make_base().save_weights("pretrained.weights.h5")
base_model = make_base()
base_model.load_weights("pretrained.weights.h5")
base_model.trainable = False

inputs = keras.Input((8, 8, 3))
h = base_model(layers.Rescaling(1 / 127.5, offset=-1)(inputs), training=False)
h = layers.Dropout(0.2)(layers.GlobalAveragePooling2D()(h))
model = keras.Model(inputs, layers.Dense(1)(h))

loss = keras.losses.BinaryCrossentropy(from_logits=True)
model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), loss, metrics=[keras.metrics.BinaryAccuracy(threshold=0.0)])
head = model.fit(train_ds, epochs=1, validation_data=validation_ds)

base_model.trainable = True
model.compile(keras.optimizers.SGD(0.02, momentum=0.9), loss, metrics=[keras.metrics.BinaryAccuracy(threshold=0.0)])
tuned = model.fit(train_ds, initial_epoch=1, epochs=3)

result = [
    *model.get_weights(),
    *map(np.array, head.history.values()),
    *map(np.array, tuned.history.values()),
    *model.evaluate(validation_ds),
]
