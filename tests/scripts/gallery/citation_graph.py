"""Classify the nodes of one fixed graph: each step passes messages over all of it, then picks the batch's nodes."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(0)
NODES, EDGES, CLASSES = 53, 140, 3
node_features = tf.constant(rng.normal(size=(NODES, 7)), tf.float32)
edges = rng.integers(0, NODES, (2, EDGES))
subjects = rng.integers(0, CLASSES, NODES)


def feed_forward(units):
    return keras.Sequential([layers.BatchNormalization(), layers.Dropout(0.2), layers.Dense(units, activation="gelu")])


class GraphConv(layers.Layer):
    def __init__(self, units):
        super().__init__()
        self.prepare, self.update = feed_forward(units), feed_forward(units)

    def call(self, inputs):
        nodes, edges, edge_weights = inputs
        messages = self.prepare(tf.gather(nodes, edges[1])) * tf.expand_dims(edge_weights, -1)
        received = tf.math.unsorted_segment_sum(messages, edges[0], num_segments=nodes.shape[0])
        return tf.nn.l2_normalize(self.update(tf.concat([nodes, received], axis=1)), axis=-1)


class NodeClassifier(keras.Model):
    def __init__(self, node_features, edges):
        super().__init__()
        self.node_features, self.edges = node_features, tf.constant(edges)
        self.edge_weights = tf.ones(edges.shape[1]) / 3
        self.preprocess, self.conv, self.logits = feed_forward(6), GraphConv(6), layers.Dense(CLASSES)

    def call(self, node_indices):
        h = self.preprocess(self.node_features)
        h += self.conv((h, self.edges, self.edge_weights))
        return self.logits(tf.gather(h, node_indices))


model = NodeClassifier(node_features, edges)
print("Output shape:", model(tf.constant([1, 10, 20])).shape)
model.compile(
    optimizer=keras.optimizers.SGD(0.05, momentum=0.9),
    loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    weighted_metrics=[keras.metrics.SparseCategoricalAccuracy(name="acc")],
)
train, test = np.split(rng.permutation(NODES), [46])
history = model.fit(x=train, y=subjects[train], epochs=2, batch_size=11, validation_split=0.15)

result = [
    *model.get_weights(),
    *map(np.array, history.history.values()),
    *model.evaluate(test, subjects[test], verbose=0),
]
