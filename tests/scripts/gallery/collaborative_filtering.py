"""Ratings from user and film embeddings, joined by a tensordot that also sums over the batch."""

import keras
import numpy as np
from keras import layers, ops

rng = np.random.default_rng(0)
USERS, FILMS = 11, 17
x = np.stack([rng.integers(0, USERS, 53), rng.integers(0, FILMS, 53)], axis=1)
y = rng.integers(1, 11, 53) / 10


class RecommenderNet(keras.Model):
    def __init__(self, width, **kwargs):
        super().__init__(**kwargs)
        options = {"embeddings_initializer": "he_normal", "embeddings_regularizer": keras.regularizers.l2(1e-4)}
        self.user_embedding, self.user_bias = layers.Embedding(USERS, width, **options), layers.Embedding(USERS, 1)
        self.film_embedding, self.film_bias = layers.Embedding(FILMS, width, **options), layers.Embedding(FILMS, 1)

    def call(self, inputs):
        users, films = inputs[:, 0], inputs[:, 1]
        # With axes=2 this is one number for the whole batch, as in the example that many have followed.
        match = ops.tensordot(self.user_embedding(users), self.film_embedding(films), 2)
        return ops.nn.sigmoid(match + self.user_bias(users) + self.film_bias(films))


model = RecommenderNet(4)
model.compile(loss=keras.losses.BinaryCrossentropy(), optimizer=keras.optimizers.Adam(0.01, epsilon=1e-3))
history = model.fit(x=x[:46], y=y[:46], batch_size=13, epochs=2, verbose=1, validation_data=(x[46:], y[46:]))

candidates = np.hstack(([[3]] * FILMS, np.arange(FILMS)[:, None]))
ratings = model.predict(candidates).flatten()
print("Top films for user 3:", ratings.argsort()[-3:][::-1])

result = [*model.get_weights(), *map(np.array, history.history.values()), ratings]
