"""A Keras script on any number of ranks: hvdtrain run -np 2 examples/fit.py"""

import keras
import numpy as np

import hvdtrain

world = hvdtrain.init(seed=0)

x = np.random.normal(size=(4096, 20))
y = (x[:, 0] * x[:, 1] > 0).astype("int32")

model = keras.Sequential([keras.layers.Dense(64, "relu"), keras.layers.Dropout(0.1), keras.layers.Dense(1, "sigmoid")])
model.compile(hvdtrain.DistributedOptimizer(keras.optimizers.Adam(0.01)), "binary_crossentropy", metrics=["accuracy"])
hvdtrain.fit(model, x, y, batch_size=256, epochs=10, validation_split=0.2, run_dir="runs/fit")
