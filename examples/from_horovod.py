"""A Horovod script with only its import changed: hvdtrain run -np 2 examples/from_horovod.py"""

import keras
import numpy as np
import tensorflow as tf

import hvdtrain.compat as hvd

hvd.init()
if gpus := tf.config.list_physical_devices("GPU"):
    tf.config.set_visible_devices(gpus[hvd.local_rank() % len(gpus)], "GPU")
    tf.config.experimental.set_memory_growth(gpus[hvd.local_rank() % len(gpus)], True)
keras.utils.set_random_seed(0)

x = np.random.normal(size=(1920, 8)).astype("float32")
y = (x[:, :1] > x[:, 1:2]).astype("float32")
x, y = x[hvd.rank() :: hvd.size()], y[hvd.rank() :: hvd.size()]

model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(16, "tanh"), keras.layers.Dense(1, "sigmoid")])
optimizer = keras.optimizers.SGD(0.1, momentum=0.9)
model.compile(hvd.DistributedOptimizer(optimizer), "binary_crossentropy", metrics=["accuracy"])
callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0), hvd.callbacks.MetricAverageCallback()]
verbose = 2 if hvd.rank() == 0 else 0
model.fit(x, y, batch_size=120 // hvd.size(), epochs=3, shuffle=False, callbacks=callbacks, verbose=verbose)
if hvd.rank() == 0:
    model.save("model.keras")
