"""A one-block GPT under XLA, with a causal mask, a hand-written masked loss and a callback that writes text."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers

rng = np.random.default_rng(0)
VOCAB, LENGTH, WIDTH = 17, 6, 8
tokens = rng.integers(1, VOCAB, (29, LENGTH + 1)).astype("int32")
tokens[np.arange(LENGTH + 1) >= rng.integers(2, LENGTH + 2, (29, 1))] = 0


def causal_mask(batch_size, length):
    mask = tf.range(length)[:, None] >= tf.range(length)
    return tf.tile(tf.reshape(mask, [1, length, length]), tf.concat([tf.expand_dims(batch_size, -1), [1, 1]], 0))


class Decoder(layers.Layer):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = layers.Embedding(VOCAB, WIDTH), layers.Embedding(LENGTH, WIDTH)
        self.attention, self.norm = layers.MultiHeadAttention(2, 4), layers.LayerNormalization(epsilon=1e-6)
        self.ffn = keras.Sequential([layers.Dense(WIDTH, activation="relu"), layers.Dense(WIDTH)])

    def call(self, ids):
        shape = tf.shape(ids)
        h = self.tokens(ids) + self.positions(tf.range(shape[1]))
        h = self.norm(h + self.attention(h, h, attention_mask=causal_mask(shape[0], shape[1])))
        return h + self.ffn(h)


def masked_loss(labels, logits):
    loss = keras.losses.sparse_categorical_crossentropy(labels, logits, from_logits=True)
    mask = tf.cast(labels != 0, loss.dtype)
    return tf.reduce_sum(loss * mask) / tf.reduce_sum(mask)


class TextGenerator(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        prompt = [3, 5]
        while len(prompt) < 4:
            logits, _ = self.model.predict(np.array([prompt + [0] * (LENGTH - len(prompt))]), verbose=0)
            prompt.append(int(logits[0, len(prompt) - 1].argmax()))
        print("generated:", prompt)


inputs = keras.Input((LENGTH,), dtype="int32")
hidden = Decoder()(inputs)
model = keras.Model(inputs, [layers.Dense(VOCAB)(hidden), hidden])
model.compile(keras.optimizers.Adam(0.005, epsilon=1e-3), loss=[masked_loss, None], jit_compile=True)

text_ds = tf.data.Dataset.from_tensor_slices(tokens).shuffle(29).batch(11).map(lambda t: (t[:, :-1], t[:, 1:]))
history = model.fit(text_ds, epochs=2, verbose=2, callbacks=[TextGenerator()])

result = [*model.get_weights(), *map(np.array, history.history.values()), *model.predict(tokens[:1, :-1])]
