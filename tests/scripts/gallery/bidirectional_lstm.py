"""Sentiment from raw strings: TextVectorization, a masking embedding and a bidirectional LSTM."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(0)
words = ["a", "bad", "dull", "film", "fine", "good", "great", "long", "plot", "the", "very", "was"]
texts = [" ".join(rng.choice(words, rng.integers(2, 8))).capitalize() + "!<br />" for _ in range(34)]
labels = [int("good" in text or "great" in text) for text in texts]
raw_ds = tf.data.Dataset.from_tensor_slices((texts, labels)).batch(11)


def standardize(text):
    text = tf.strings.regex_replace(tf.strings.lower(text), "<br />", " ")
    return tf.strings.regex_replace(text, "[!.,]", "")


vectorize = layers.TextVectorization(standardize=standardize, max_tokens=16, output_sequence_length=7)
vectorize.adapt(raw_ds.map(lambda text, label: text))

inputs = keras.Input(shape=(1,), dtype="string", name="text")
h = layers.Embedding(16, 6, mask_zero=True)(vectorize(inputs))
h = layers.Bidirectional(layers.LSTM(4, dropout=0.1))(h)
model = keras.Model(inputs, layers.Dense(1, activation="sigmoid")(h))

model.compile(keras.optimizers.Adam(0.01, epsilon=1e-3), "binary_crossentropy", metrics=["accuracy"])
history = model.fit(raw_ds, epochs=2)
predictions = model.predict(tf.constant([["The film was great"], ["Very dull plot"], ["An unknown word"]]))

result = [*model.get_weights(), *map(np.array, history.history.values()), predictions]
