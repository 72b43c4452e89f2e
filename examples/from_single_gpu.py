"""A single-GPU script, moved to hvdtrain: hvdtrain run -np 2 examples/from_single_gpu.py"""

import keras
import numpy as np

import hvdtrain

hvdtrain.init(seed=0)

x = np.random.normal(size=(1920, 8)).astype("float32")
y = (x[:, :1] > x[:, 1:2]).astype("float32")

model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(16, "tanh"), keras.layers.Dense(1, "sigmoid")])
optimizer = keras.optimizers.SGD(0.1, momentum=0.9)
model.compile(hvdtrain.DistributedOptimizer(optimizer), "binary_crossentropy", metrics=["accuracy"])
hvdtrain.fit(model, x, y, batch_size=120, epochs=3, shuffle=False)
hvdtrain.on_chief(model.save, "model.keras")
