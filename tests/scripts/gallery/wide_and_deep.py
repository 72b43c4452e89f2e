"""An imbalanced table with dict inputs, lookups, a feature cross, class weights and the AUC."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

rng = np.random.default_rng(0)
ROWS = 59
table = {
    "age": rng.normal(45, 12, (ROWS, 1)).astype("float32"),
    "job": rng.choice(["clerk", "cook", "nurse", "pilot"], (ROWS, 1)),
    "region": rng.choice([10, 20, 35], (ROWS, 1)),
}
target = (rng.random((ROWS, 1)) < 0.3).astype("int64")
dataset = tf.data.Dataset.from_tensor_slices((table, target))
train_ds, val_ds = dataset.take(46).shuffle(46).batch(13), dataset.skip(46).batch(11)

inputs = {
    "age": keras.Input((1,), name="age"),
    "job": keras.Input((1,), name="job", dtype="string"),
    "region": keras.Input((1,), name="region", dtype="int64"),
}
normalizer, jobs, regions = layers.Normalization(), layers.StringLookup(), layers.IntegerLookup(output_mode="one_hot")
normalizer.adapt(train_ds.map(lambda features, _: features["age"]))
jobs.adapt(train_ds.map(lambda features, _: features["job"]))
regions.adapt(train_ds.map(lambda features, _: features["region"]))

crossed = layers.HashedCrossing(8, output_mode="one_hot")((inputs["job"], inputs["region"]))
wide = layers.concatenate([ops.cast(regions(inputs["region"]), "float32"), crossed])
job = layers.Flatten()(layers.Embedding(jobs.vocabulary_size(), 3)(jobs(inputs["job"])))
deep = layers.Dense(6)(layers.concatenate([normalizer(inputs["age"]), job]))
deep = layers.Dropout(0.1)(layers.ReLU()(layers.BatchNormalization()(deep)))
model = keras.Model(inputs, layers.Dense(1, activation="sigmoid")(layers.concatenate([wide, deep])))

metrics = [
    keras.metrics.AUC(name="auc"),
    keras.metrics.Precision(name="precision"),
    keras.metrics.TruePositives(name="tp"),
]
model.compile(keras.optimizers.SGD(0.05, momentum=0.9), "binary_crossentropy", metrics=metrics)
counts = np.bincount(target[:46, 0])
class_weight = {0: 23 / counts[0], 1: 23 / counts[1]}
history = model.fit(train_ds, epochs=2, validation_data=val_ds, class_weight=class_weight, verbose=2)

sample = {"age": 60.0, "job": "diver", "region": 20}
prediction = model.predict({name: tf.convert_to_tensor([[value]]) for name, value in sample.items()})
result = [*model.get_weights(), *map(np.array, history.history.values()), prediction]
