"""Tiny KerasHub tasks of the real classes, and data for them. Nothing is downloaded."""

import string

import keras
import numpy as np

from tests.harness.models import seeded

WORDS = ["the", "a", "cat", "dog", "sat", "ran", "on", "far", "mat", "home"]
LENGTH = 12


def sentences(count=11, seed=0):
    rng = np.random.default_rng(seed)
    return [" ".join(rng.choice(WORDS, rng.integers(1, 7))) for _ in range(count)]


def labels(count=11):
    return np.random.default_rng(1).integers(3, size=count)


def images(count=11):
    # KerasHub itself resizes integer images in two ways, depending on whether Grain is installed.
    return np.random.default_rng(2).integers(256, size=(count, 10, 14, 3)).astype("float32")


def _models():
    # Test files import this module also where KerasHub is absent.
    import keras_hub

    return keras_hub.models


def compiled(task, **options):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    options = {"metrics": None, "weighted_metrics": ["sparse_categorical_accuracy"], "jit_compile": False} | options
    seeded(task).compile(optimizer=keras.optimizers.SGD(0.01), loss=loss, **options)
    return task


def gpt2(dropout=0.0):
    models, tokens = _models(), ["!", "<|endoftext|>", "Ġ", *string.ascii_lowercase, "at", "th"]
    tokenizer = models.GPT2Tokenizer({token: number for number, token in enumerate(tokens)}, ["a t", "t h"])
    backbone = models.GPT2Backbone(len(tokens), 1, 2, 8, 16, dropout=dropout, max_sequence_length=LENGTH)
    return models.GPT2CausalLM(backbone, models.GPT2CausalLMPreprocessor(tokenizer, sequence_length=LENGTH))


def _distilbert(dropout):
    models, tokens = _models(), ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    backbone = models.DistilBertBackbone(len(tokens), 1, 2, 8, 16, dropout=dropout, max_sequence_length=LENGTH)
    return backbone, models.DistilBertTokenizer(tokens)


def classifier(dropout=0.0):
    models, (backbone, tokenizer) = _models(), _distilbert(dropout)
    preprocessor = models.DistilBertTextClassifierPreprocessor(tokenizer, sequence_length=LENGTH)
    return models.DistilBertTextClassifier(backbone, 3, preprocessor, hidden_dim=8, dropout=dropout)


def masked_lm():
    models, (backbone, tokenizer) = _models(), _distilbert(0.0)
    options = {"sequence_length": LENGTH, "mask_selection_rate": 0.5, "mask_selection_length": 3}
    return models.DistilBertMaskedLM(backbone, models.DistilBertMaskedLMPreprocessor(tokenizer, **options))


def image_classifier():
    import keras_hub

    converter = keras_hub.layers.ViTImageConverter(image_size=(8, 8), scale=1 / 255)
    backbone = _models().ViTBackbone((8, 8, 3), 4, 1, 2, 8, 16)
    return _models().ViTImageClassifier(backbone, 3, _models().ViTImageClassifierPreprocessor(converter))


def around(preprocessor, width=None):
    """The smallest task: it averages over axis 1 of what `preprocessor` returns, padding included."""
    inputs = keras.Input((width,))
    hidden = keras.layers.Dense(4, "tanh")(keras.layers.Reshape((-1, 1))(inputs))
    task = _models().Task(inputs, keras.layers.Dense(3)(keras.layers.GlobalAveragePooling1D()(hidden)), compile=False)
    task.preprocessor = preprocessor
    return task
