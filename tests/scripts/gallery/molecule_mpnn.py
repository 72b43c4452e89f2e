"""Message passing on molecules merged into one graph a batch, so atoms, bonds and labels differ in rows."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(0)
sizes = rng.integers(3, 7, 26)
chains = [[[i, i + 1] for i in range(n - 1)] + [[i + 1, i] for i in range(n - 1)] for n in sizes]
atoms = tf.RaggedTensor.from_row_lengths(rng.random((sizes.sum(), 4), dtype="float32"), sizes)
pairs = tf.ragged.constant(chains, ragged_rank=1, dtype=tf.int64)
bonds = pairs.with_values(rng.random((len(pairs.values), 2), dtype="float32"))
permeable = rng.integers(0, 2, (26, 1)).astype("float32")


def merge_molecules(batch, labels):
    atoms, bonds, pairs = batch
    offsets = tf.repeat(tf.cumsum(atoms.row_lengths(), exclusive=True), pairs.row_lengths())
    molecule = tf.repeat(tf.range(atoms.nrows()), atoms.row_lengths())
    return (atoms.flat_values, bonds.flat_values, pairs.flat_values + offsets[:, None], molecule), labels


dataset = tf.data.Dataset.from_tensor_slices(((atoms, bonds, pairs), permeable))
dataset = dataset.ragged_batch(7).map(merge_molecules).prefetch(-1)


class MessagePassing(layers.Layer):
    def __init__(self, steps):
        super().__init__()
        self.steps, self.edge_network, self.cell = steps, layers.Dense(4 * 4), layers.GRUCell(4)

    def call(self, inputs):
        atoms, bonds, pairs = inputs
        matrices = tf.reshape(self.edge_network(bonds), (-1, 4, 4))
        for _ in range(self.steps):
            messages = tf.squeeze(matrices @ tf.gather(atoms, pairs[:, 1])[..., None], -1)
            received = tf.math.unsorted_segment_sum(messages, pairs[:, 0], tf.shape(atoms)[0])
            atoms, _ = self.cell(received, [atoms])
        return atoms


class Readout(layers.Layer):
    def call(self, inputs):
        atoms, molecule = inputs
        return tf.math.segment_mean(atoms, molecule)


inputs = [keras.Input((4,)), keras.Input((2,)), keras.Input((2,), dtype="int64"), keras.Input((), dtype="int64")]
h = Readout()([MessagePassing(steps=2)(inputs[:3]), inputs[3]])
model = keras.Model(inputs, layers.Dense(1, activation="sigmoid")(layers.Dense(6, activation="relu")(h)))

model.compile(
    keras.optimizers.Adam(0.005, epsilon=1e-3),
    keras.losses.BinaryCrossentropy(),
    metrics=[keras.metrics.AUC(name="AUC")],
)
history = model.fit(dataset, epochs=2, verbose=2, class_weight={0: 2.0, 1: 0.5})

result = [*model.get_weights(), *map(np.array, history.history.values()), model.predict(dataset)]
