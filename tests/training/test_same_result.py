"""`hvdtrain.fit` on N ranks against `model.fit` in this process, which has never started hvdtrain."""

import functools
import itertools

import keras
import numpy as np
import pytest

import hvdtrain
from tests.harness import recipes
from tests.harness.models import assert_all_close, compiled, mlp, regression
from tests.harness.modes import each_name_with_and_without_xla
from tests.harness.ranks import on, slow
from tests.harness.recipes import plain_keras


def distributed(world, name, **options):
    return recipes.train(hvdtrain.fit, name, **options)


def cases():
    """Every recipe on 1, 2 and 3 ranks, with and without XLA. The default run has a part of those."""
    for name, size, xla in itertools.product(recipes.RECIPES, (1, 2, 3), (False, True)):
        usual = [(2, True), (3, False)] if name in recipes.COMMON else [(2, False)]
        usual += [(1, False)] if name == "ragged_batches" else []
        marks = [] if (size, xla) in usual else [pytest.mark.long]
        yield pytest.param(size, name, xla, id=f"{name}-{size}ranks-{'xla' if xla else 'graph'}", marks=marks)


@pytest.mark.parametrize(("ranks", "name", "jit_compile"), list(cases()), indirect=["ranks"])
def test_weights_and_history_are_those_of_one_process(ranks, name, jit_compile):
    reply = ranks.observe(distributed, name, jit_compile=jit_compile)
    assert_all_close(reply.values, plain_keras(name, jit_compile=False))
    assert reply.warnings == []


@on(3)
@pytest.mark.parametrize(
    "name",
    ["masked_sequences", "added_losses_that_sum_and_average", slow("own_train_step"), "model_that_is_built_by_fit"],
)
def test_eager_steps_give_the_same(ranks, name):
    assert_all_close(ranks.run(distributed, name, run_eagerly=True), plain_keras(name, jit_compile=False))


@on(slow(1), 2, slow(3))
@each_name_with_and_without_xla(["mixed_float16", "mixed_bfloat16"], graph=["mixed_float16"], xla=["mixed_bfloat16"])
def test_mixed_precision_agrees_within_its_rounding(ranks, name, jit_compile):
    bits = {"mixed_float16": 11, "mixed_bfloat16": 8}[name]
    options = {"policy": name, "jit_compile": jit_compile, "auto_scale_loss": True}
    results = ranks.run(distributed, "class_weights_and_auc", metrics=None, **options)
    assert_all_close(results, plain_keras("class_weights_and_auc", metrics=None, **options), tolerance=2 * 2.0**-bits)


def _sizes():
    rng = np.random.default_rng(0)
    return [(1, 1), (2, 5), *((int(rng.integers(1, 30)), int(rng.integers(1, 13))) for _ in range(10))]


def _train_on_each_size(fit):
    model, results = compiled(mlp(), keras.optimizers.SGD(0.02), metrics=["mae"]), []
    first = model.get_weights()
    for count, batch_size in _sizes():
        model.set_weights(first)
        history = fit(model, *regression(count, seed=count), batch_size=batch_size, shuffle=False, verbose=0)
        results.append((model.get_weights(), history.history))
    return results


@functools.cache
def _each_size_in_plain_keras():
    return _train_on_each_size(keras.Model.fit)


def test_any_data_size_and_batch_size_give_the_one_process_result(ranks):
    assert_all_close(ranks.run(lambda world: _train_on_each_size(hvdtrain.fit)), _each_size_in_plain_keras())


@on(2)
def test_loss_across_examples_gives_the_one_process_result(ranks):
    def train(fit):
        model = compiled(mlp(), loss=lambda y, p: keras.ops.sqrt(keras.ops.mean((y - p) ** 2)))
        history = fit(model, *regression(), epochs=2, validation_split=0.3, shuffle=False, verbose=0)
        return model.get_weights(), history.history

    reply = ranks.observe(lambda world: train(hvdtrain.fit))
    assert_all_close(reply.values, train(keras.Model.fit))
    assert reply.warnings == []


@on(3)
def test_first_trace_serves_full_ragged_and_empty_slices(ranks):
    def train(world):
        traces = []

        class Counting(keras.layers.Layer):
            def call(self, x):
                traces.append(x.shape)
                return x

        model = compiled(mlp(1, Counting()))
        traces.clear()
        hvdtrain.fit(model, *regression(3), verbose=0)
        first = len(traces)
        hvdtrain.fit(model, *regression(), batch_size=11, epochs=2, verbose=0)
        return first, len(traces)

    assert ranks.run(train) == [(1, 1)] * 3


@on(3)
def test_ranks_start_from_the_chiefs_weights(ranks):
    def train(fit, scale):
        model = compiled(mlp())
        model.set_weights([weight * scale for weight in model.get_weights()])
        fit(model, *regression(), batch_size=11, shuffle=False, verbose=0)
        return model.get_weights()

    assert_all_close(ranks.run(lambda world: train(hvdtrain.fit, 1 + world.rank)), train(keras.Model.fit, 1))


@on(2)
def test_batch_norm_chosen_to_be_per_rank_ends_with_averaged_statistics(ranks):
    def train(world):
        hvdtrain.init(sync_batch_norm=False)
        model = compiled(keras.Sequential([keras.Input((1,)), keras.layers.BatchNormalization(momentum=0.0)]))
        x = np.array([[0.0], [2.0], [10.0], [12.0]])
        hvdtrain.fit(model, x, x, batch_size=4, epochs=2, shuffle=False, verbose=0)
        return model.get_weights()[2:]

    reply = ranks.observe(train)
    assert_all_close(reply.values, [np.array([6.0]), np.array([1.0])])
    assert reply.warnings == []


@on(2)
@pytest.mark.parametrize("is_synchronised", [slow(True), False])
def test_rank_with_no_examples_leaves_batch_norm_alone(ranks, is_synchronised):
    def train(fit):
        model = compiled(keras.Sequential([keras.Input((3, 1)), keras.layers.BatchNormalization(momentum=0.5)]))
        x = np.arange(12.0).reshape(4, 3, 1) ** 2 / 20
        fit(model, x, x, batch_size=1, shuffle=False, verbose=0)
        return model.get_weights()

    def on_rank(world):
        hvdtrain.init(sync_batch_norm=is_synchronised)
        return train(hvdtrain.fit)

    assert_all_close(ranks.run(on_rank), train(keras.Model.fit))
