"""Forecast a series from sliding windows with an LSTM and an RMSE loss, keeping the best weights."""

import keras
import numpy as np
from keras import layers, ops

rng = np.random.default_rng(0)
PAST, FUTURE, SPLIT = 8, 2, 47
hours = np.arange(72)
series = np.stack([np.sin(hours / 4), np.cos(hours / 9), hours / 72], axis=1) + rng.normal(0, 0.1, (72, 3))
series = ((series - series[:SPLIT].mean(0)) / series[:SPLIT].std(0)).astype("float32")


def windows(rows, **options):
    targets = rows[PAST + FUTURE :, :1]
    return keras.utils.timeseries_dataset_from_array(
        rows, targets, PAST // 2, sampling_rate=2, batch_size=11, **options
    )


def rmse(y_true, y_pred):
    return ops.sqrt(ops.mean(ops.square(y_true - y_pred)))


train_ds, val_ds = windows(series[: SPLIT + 3], shuffle=True), windows(series[SPLIT:])
for batch in train_ds.take(1):
    features, _ = batch

inputs = keras.Input(shape=(features.shape[1], features.shape[2]))
h = layers.Conv1D(4, 2, padding="causal", activation="relu")(inputs)
model = keras.Model(inputs, layers.Dense(1)(layers.LSTM(5)(h)))
model.compile(
    keras.optimizers.Adam(0.01, epsilon=1e-3), loss=rmse, metrics=["mae", keras.metrics.RootMeanSquaredError()]
)

callbacks = [
    keras.callbacks.ModelCheckpoint("forecast.weights.h5", save_weights_only=True, save_best_only=True, verbose=1),
    keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.8),
]
history = model.fit(train_ds, epochs=2, validation_data=val_ds, callbacks=callbacks)
model.load_weights("forecast.weights.h5")

result = [*model.get_weights(), *map(np.array, history.history.values()), model.predict(val_ds)]
