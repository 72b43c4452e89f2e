"""A convnet with batch norm, augmentation layers, dropout and the usual callbacks."""

import keras
import numpy as np
from keras import layers

rng = np.random.default_rng(0)
x = rng.integers(0, 256, (47, 12, 12, 3)).astype("float32")
y = keras.utils.to_categorical(rng.integers(0, 4, 47), 4)

augmentation = keras.Sequential([layers.RandomFlip("horizontal"), layers.RandomRotation(0.1)])

inputs = keras.Input((12, 12, 3))
h = layers.Rescaling(1.0 / 255)(augmentation(inputs))
for filters in (4, 8):
    h = layers.Conv2D(filters, 3, strides=2, padding="same")(h)
    h = layers.BatchNormalization()(h)
    h = layers.Activation("relu")(h)
h = layers.Dropout(0.25)(layers.GlobalAveragePooling2D()(h))
model = keras.Model(inputs, layers.Dense(4, activation="softmax")(h))
model.summary()

model.compile(keras.optimizers.SGD(0.05, momentum=0.9), "categorical_crossentropy", metrics=["accuracy"])
callbacks = [
    keras.callbacks.ModelCheckpoint("best.keras", save_best_only=True),
    keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=1, min_delta=0.5),
    keras.callbacks.EarlyStopping(patience=3, restore_best_weights=True),
    keras.callbacks.CSVLogger("log.csv"),
]
history = model.fit(x, y, batch_size=11, epochs=2, validation_split=0.15, callbacks=callbacks)

best = keras.models.load_model("best.keras")
score = model.evaluate(x[:13], y[:13], verbose=0)
print("Test loss:", score[0])

result = [*model.get_weights(), *map(np.array, history.history.values()), *score, best.predict(x[:5])]
