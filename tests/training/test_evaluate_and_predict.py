import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtrain
from tests.harness.models import assert_all_close, classes, compiled, mlp, regression, seeded
from tests.harness.ranks import on, slow


@on(2)
def test_100_right_on_one_rank_and_10_wrong_on_another_is_0_909(ranks):
    def score(world):
        model = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
        model.compile(loss="binary_crossentropy", metrics=["binary_accuracy"])
        count = [100, 10][world.rank]
        own = tf.data.Dataset.from_tensor_slices((np.full((count, 1), 0.9 - 0.8 * world.rank), np.ones((count, 1))))
        return hvdtrain.evaluate(model, lambda world: own.batch(8), verbose=0, return_dict=True)["binary_accuracy"]

    assert ranks.run(score) == pytest.approx([100 / 110] * 2)


@on(slow(1), 2, slow(3))
@pytest.mark.parametrize("jit_compile", [False, True], ids=["graph", "xla"])
def test_metrics_that_are_not_means_equal_one_process(ranks, jit_compile):
    def score(evaluate):
        kinds = keras.metrics
        metrics = [kinds.AUC(), kinds.Precision(), kinds.F1Score(threshold=0.5), kinds.BinaryIoU(), kinds.R2Score()]
        model = compiled(mlp(activation="sigmoid"), loss="bce", metrics=metrics, jit_compile=jit_compile)
        x, y = classes(47, kinds=2)
        return [np.asarray(value) for value in evaluate(model, x, y[:, None] * 1.0, batch_size=5, verbose=0)]

    assert_all_close(ranks.run(lambda world: score(hvdtrain.evaluate)), score(keras.Model.evaluate))


@pytest.mark.parametrize("jit_compile", [False, True], ids=["graph", "xla"])
def test_nested_predictions_come_in_input_order(ranks, jit_compile):
    def run(predict):
        x = keras.Input((5,))
        model = seeded(keras.Model(x, {"a": keras.layers.Dense(2)(x), "b": [keras.layers.Dense(3)(x), x * 2]}))
        model.jit_compile = jit_compile
        whole, cut = (predict(model, regression()[0], batch_size=11, steps=steps, verbose=0) for steps in (None, 1))
        return whole, cut

    assert_all_close(ranks.run(lambda world: run(hvdtrain.predict)), run(keras.Model.predict))


@on(2)
def test_weights_loaded_on_the_chief_alone_are_used_everywhere(ranks):
    def run(world):
        model = seeded(mlp(), seed=world.rank)
        return hvdtrain.predict(model, regression()[0])

    reply = ranks.observe(run)
    assert_all_close(reply.values, mlp().predict(regression()[0], verbose=0))
    assert ["take the chief's" in warning for warning in reply.warnings] == [True]


@on(2)
def test_output_without_a_row_for_each_example_is_that_of_one_process(ranks):
    def run(predict):
        x = keras.Input((5,))
        return predict(keras.Model(x, keras.ops.transpose(x)), regression()[0], verbose=0)

    assert_all_close(ranks.run(lambda world: run(hvdtrain.predict)), run(keras.Model.predict))


@on(2)
def test_only_the_chief_prints(ranks):
    def run(world):
        model = compiled(mlp())
        hvdtrain.fit(model, *regression(), epochs=2, validation_split=0.2)
        hvdtrain.evaluate(model, *regression())

    chief, other = ranks.observe(run).printed
    assert "epoch 2/2  step 2  loss" in chief
    assert "val_loss" in chief
    assert other == ""
