"""Small seeded models and data, and comparisons with plain Keras."""

import keras
import numpy as np
from keras import layers

TOLERANCE = 1e-5


def seeded(model, seed=0):
    """Weights from NumPy, so that they do not depend on what else a process has drawn."""
    rng = np.random.default_rng(seed)
    for weight in model.trainable_weights:
        weight.assign(rng.normal(0, 0.4, weight.shape))
    return model


def mlp(outputs=1, *between, activation=None, cls=keras.Model, **dense):
    x = inputs = keras.Input((5,))
    for layer in (layers.Dense(8, "tanh", **dense), *between, layers.Dense(outputs, activation, dtype="float32")):
        x = layer(x)
    return seeded(cls(inputs, x))


def compiled(model, optimizer=None, loss="mse", **options):
    model.compile(optimizer or keras.optimizers.SGD(0.1, momentum=0.9), loss, **options)
    return model


def regression(count=23, seed=1):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(count, 5)).astype("float32"), rng.normal(size=(count, 1)).astype("float32")


def classes(count=23, kinds=3):
    return regression(count)[0], np.random.default_rng(2).integers(kinds, size=count)


def sequences(count=23):
    """Tokens padded with 0 to very unequal lengths, and a label for each position."""
    rng = np.random.default_rng(3)
    tokens = rng.integers(1, 12, size=(count, 7)) * (np.arange(7) < rng.integers(1, 8, size=(count, 1)))
    return tokens.astype("int32"), rng.integers(3, size=(count, 7))


def assert_close(found, expected, tolerance=TOLERANCE):
    keras.tree.assert_same_structure(keras.tree.lists_to_tuples(found), keras.tree.lists_to_tuples(expected))
    for one, other in zip(keras.tree.flatten(found), keras.tree.flatten(expected), strict=True):
        assert np.isfinite(one).all()
        np.testing.assert_allclose(one, other, rtol=0, atol=tolerance * max(1, np.abs(other).max(initial=0)))


def assert_identical(results):
    for result in results[1:]:
        assert_close(result, results[0], tolerance=0)


def assert_all_close(results, expected, tolerance=TOLERANCE):
    """Every rank has the same bits, and those are near `expected`."""
    assert_identical(results)
    assert_close(results[0], expected, tolerance)
