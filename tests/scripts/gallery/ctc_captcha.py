"""Read captchas with a convnet and an RNN, whose CTC loss is added by an endpoint layer."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

rng = np.random.default_rng(0)
images = rng.random((33, 16, 4, 1), dtype="float32")
labels = rng.integers(1, 6, (33, 3)).astype("int32")
dataset = tf.data.Dataset.from_tensor_slices({"image": images, "label": labels})
train_ds, validation_ds = dataset.take(26).batch(7).prefetch(tf.data.AUTOTUNE), dataset.skip(26).batch(7)


class CTCLayer(layers.Layer):
    def call(self, y_true, y_pred):
        batch_length = ops.shape(y_true)[0]
        input_length = ops.shape(y_pred)[1] * ops.ones((batch_length,), dtype="int32")
        label_length = ops.shape(y_true)[1] * ops.ones((batch_length,), dtype="int32")
        # One loss for each example: Keras sums what add_loss is given.
        self.add_loss(ops.ctc_loss(y_true, y_pred, label_length, input_length, mask_index=0))
        return y_pred

    def compute_output_shape(self, y_true_shape, y_pred_shape):
        return y_pred_shape


image = keras.Input((16, 4, 1), name="image")
label = keras.Input((3,), dtype="int32", name="label")
h = layers.Conv2D(4, 3, activation="relu", kernel_initializer="he_normal", padding="same")(image)
h = layers.Reshape((8, 8))(layers.MaxPooling2D()(h))
h = layers.SimpleRNN(6, return_sequences=True)(layers.Dropout(0.2)(h))
logits = layers.Dense(6, name="logits")(h)
model = keras.Model({"image": image, "label": label}, CTCLayer()(label, logits))

model.compile(optimizer=keras.optimizers.SGD(0.003, momentum=0.9))
history = model.fit(train_ds, validation_data=validation_ds, epochs=2)

reader = keras.Model(image, model.get_layer("logits").output)
result = [*model.get_weights(), *map(np.array, history.history.values()), reader.predict(images[:5])]
