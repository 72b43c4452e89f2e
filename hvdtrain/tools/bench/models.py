"""The models that are timed, with synthetic examples. Builders take the `keras` module, so tf-keras works too."""

from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Literal

import numpy as np

if TYPE_CHECKING:
    from keras import Loss, Model, Optimizer

CLASSES = 10
BLOCKS, WIDTH = 50, 128
VOCABULARY, EMBEDDING, TOKENS = 1_000_000, 64, 32
WORDS, CONTEXT, DECODERS, FEATURES, HEADS = 4096, 256, 4, 256, 4
RATE, MOMENTUM, WEIGHT_DECAY = 1e-3, 0.9, 0.01


@dataclass(frozen=True)
class ModelSpec:
    """`shape` is that of one input, and `per_rank` the usual number of examples for a rank."""

    build: Callable[[ModuleType], "Model"]
    shape: tuple[int, ...]
    per_rank: int
    optimizer: Literal["adam", "adamw", "momentum", "sgd"]
    parameters: int
    takes_tokens: bool = False
    predicts_tokens: bool = False

    def examples(self, count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        rng, shape = np.random.default_rng(seed), (count, *self.shape)
        if self.predicts_tokens:
            text = rng.integers(WORDS, size=(count, CONTEXT + 1))
            return text[:, :-1].copy(), text[:, 1:].copy()
        inputs = rng.integers(VOCABULARY, size=shape) if self.takes_tokens else rng.random(shape, np.float32)
        return inputs, rng.integers(CLASSES, size=count)

    def optimizer_from(self, optimizers: ModuleType) -> "Optimizer":
        if self.optimizer == "adam":
            return optimizers.Adam(RATE)
        if self.optimizer == "adamw":
            return optimizers.AdamW(RATE, WEIGHT_DECAY)
        return optimizers.SGD(RATE, momentum=MOMENTUM if self.optimizer == "momentum" else 0.0)

    def compiled(self, keras: ModuleType) -> "Model":
        model = self.build(keras)
        model.compile(self.optimizer_from(keras.optimizers), loss_from(keras))
        return model


def loss_from(keras: ModuleType, **options: object) -> "Loss":
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True, **options)


def _mnist(keras: ModuleType) -> "Model":
    layers = keras.layers
    x = images = keras.Input((28, 28, 1))
    for channels in (32, 64):
        x = layers.MaxPooling2D(2)(layers.Conv2D(channels, 5, padding="same", activation="relu")(x))
    x = layers.Dropout(0.4)(layers.Dense(1024, "relu")(layers.Flatten()(x)))
    return keras.Model(images, layers.Dense(CLASSES)(x))


def _resnet50(keras: ModuleType) -> "Model":
    return keras.applications.ResNet50(weights=None, classifier_activation=None)


def _deep(keras: ModuleType) -> "Model":
    layers = keras.layers
    x = inputs = keras.Input((WIDTH,))
    for _ in range(BLOCKS):
        x = layers.Add()([x, layers.Dense(WIDTH)(layers.Dense(WIDTH, "tanh")(x))])
    return keras.Model(inputs, layers.Dense(CLASSES)(x))


def _embedding(keras: ModuleType) -> "Model":
    layers = keras.layers
    tokens = keras.Input((TOKENS,), dtype="int64")
    x = layers.Flatten()(layers.Embedding(VOCABULARY, EMBEDDING)(tokens))
    return keras.Model(tokens, layers.Dense(CLASSES)(layers.Dense(256, "relu")(layers.Dense(512, "relu")(x))))


def _transformer(keras: ModuleType) -> "Model":
    """A decoder in the form of GPT-2, without dropout."""
    import tensorflow as tf

    layers, small = keras.layers, keras.initializers.RandomNormal(stddev=0.02)

    class Vocabulary(layers.Layer):  # type: ignore[name-defined]
        """Embeds tokens and their positions, and scores the next token with the same table."""

        def build(self, _: object) -> None:
            self.words = self.add_weight(name="words", shape=(WORDS, FEATURES), initializer=small)
            self.positions = self.add_weight(name="positions", shape=(CONTEXT, FEATURES), initializer="zeros")

        def call(self, x: tf.Tensor) -> tf.Tensor:
            if x.dtype.is_integer:
                return tf.gather(self.words, x) + self.positions
            return tf.reshape(tf.matmul(tf.reshape(x, [-1, FEATURES]), self.words, False, True), [-1, CONTEXT, WORDS])

    tokens, vocabulary = keras.Input((CONTEXT,), dtype="int64"), Vocabulary()
    x = vocabulary(tokens)
    for _ in range(DECODERS):
        normed = layers.LayerNormalization(epsilon=1e-5)(x)
        x += layers.MultiHeadAttention(HEADS, FEATURES // HEADS)(normed, normed, use_causal_mask=True)
        x += layers.Dense(FEATURES)(layers.Dense(4 * FEATURES, "gelu")(layers.LayerNormalization(epsilon=1e-5)(x)))
    return keras.Model(tokens, vocabulary(layers.LayerNormalization(epsilon=1e-5)(x)))


SPECS = {
    "mnist": ModelSpec(_mnist, (28, 28, 1), 64, "adam", 3_274_634),
    "resnet50": ModelSpec(_resnet50, (224, 224, 3), 4, "momentum", 25_583_592),
    "deep": ModelSpec(_deep, (WIDTH,), 256, "adam", 1_652_490),
    # Plain SGD is the one optimizer whose sparse update is the same arithmetic in every framework.
    "embedding": ModelSpec(_embedding, (TOKENS,), 512, "sgd", 65_182_986, takes_tokens=True),
    "transformer": ModelSpec(_transformer, (CONTEXT,), 8, "adamw", 4_273_664, predicts_tokens=True),
}
