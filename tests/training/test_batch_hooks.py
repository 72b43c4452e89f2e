"""Which batches run, and what callbacks are told of them, against plain Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtrain
from tests.harness.models import assert_all_close, compiled, mlp, regression
from tests.harness.ranks import on, slow

X, Y = regression(27)  # seven batches
MODES = {"graph": {}, "eager": {"run_eagerly": True}, "xla": {"jit_compile": True}}


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 7

    def __getitem__(self, index):
        return X[4 * index : 4 * index + 4], Y[4 * index : 4 * index + 4]


def dataset():
    return tf.data.Dataset.from_tensor_slices((X, Y)).batch(4)


DATA = {
    "known": dataset,
    "unknown": lambda: dataset().filter(lambda x, y: True),
    "endless": lambda: dataset().repeat(),
    "py_dataset": Batches,
}


def spy_on(calls):
    def note(hook, *args, **_):
        calls.append((hook, *(arg for arg in args if type(arg) is int), spy.params["epochs"], spy.params["steps"]))

    spy = keras.callbacks.Callback()
    for hook in dir(spy):
        if hook.startswith(("on_train", "on_test", "on_predict", "on_epoch")):
            setattr(spy, hook, lambda *args, hook=hook, **_: note(hook, *args))
    return spy


def use(api, size, cases, mode="graph", **options):
    """Fit, evaluate and predict on each kind of data and number of steps. `api` is hvdtrain or `keras.Model`."""
    model, calls, numbers = compiled(mlp(), keras.optimizers.SGD(0.02), steps_per_execution=size, **MODES[mode]), [], []
    for kind, steps in cases:
        calls.append((kind, steps))
        data, common = DATA[kind], {"callbacks": [spy_on(calls)], "verbose": 0}
        lengths = {"epochs": 3, "steps_per_epoch": steps, "validation_steps": steps}
        history = api.fit(model, data(), validation_data=data(), shuffle=False, **lengths, **common, **options)
        numbers += [history.history, api.evaluate(model, data(), steps=steps, **common)]
        numbers.append(api.predict(model, data(), steps=steps, **common))
    return calls, [*numbers, model.get_weights()]


def assert_as_in_keras(results, expected):
    for calls, _ in results:
        assert calls == expected[0]
    assert_all_close([numbers for _, numbers in results], expected[1])


CASES = [("known", None), ("known", 4), ("unknown", None), ("unknown", 10), ("endless", 2)]
MORE = [("known", 7), ("known", 10), ("unknown", 5), ("endless", 10), ("py_dataset", None), ("py_dataset", 4)]


@on(2)
@pytest.mark.parametrize(
    ("size", "mode", "cases"),
    [
        (3, "graph", CASES),
        slow(3, "graph", MORE),
        slow(3, "eager", CASES),
        slow(3, "xla", CASES),
        slow(1, "graph", CASES + MORE),
        slow(9, "graph", CASES + MORE[:2]),
    ],
)
def test_callbacks_get_the_calls_and_batch_numbers_of_keras(ranks, size, mode, cases):
    results = ranks.run(lambda world: use(hvdtrain, size, cases, mode))
    assert_as_in_keras(results, use(keras.Model, size, cases, mode))


@on(2)
def test_checkpoint_inside_a_group_is_hidden_from_callbacks(ranks, tmp_path):
    cases = [("known", None)]
    results = ranks.run(lambda world: use(hvdtrain, 3, cases, run_dir=tmp_path, checkpoint_every=2))
    assert_as_in_keras(results, use(keras.Model, 3, cases))


@on(2)
def test_limits_of_keras_config_are_obeyed(ranks):
    def limited(api):
        keras.config.set_max_epochs(2)
        keras.config.set_max_steps_per_epoch(3)
        try:
            return use(api, 1, [("endless", None), ("known", 2), ("known", 5)])
        finally:
            keras.config.set_max_epochs(None)
            keras.config.set_max_steps_per_epoch(None)

    reply = ranks.observe(lambda world: limited(hvdtrain))
    assert_as_in_keras(reply.values, limited(keras.Model))
    assert reply.warnings[:2] == [
        "keras.config.max_epochs limits this run to 2 of its 3 epochs",
        "keras.config.max_steps_per_epoch limits steps_per_epoch to 3",
    ]


@on(2)
def test_data_that_ends_with_an_epoch_is_read_again_with_a_warning(ranks):
    def losses(fit, kind):
        history = fit(compiled(mlp()), DATA[kind](), epochs=2, steps_per_epoch=7, shuffle=False, verbose=0)
        return np.array(history.history["loss"])

    reply = ranks.observe(lambda world: losses(hvdtrain.fit, "unknown"))
    assert_all_close(reply.values, losses(keras.Model.fit, "endless"))
    assert ["Keras would make the next epoch an empty one" in warning for warning in reply.warnings] == [True]
