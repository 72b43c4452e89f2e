"""Micro-batches against whole ones."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import hvdtrain
from tests.harness import recipes, runs
from tests.harness.models import assert_all_close, assert_close, assert_identical, compiled, mlp, regression
from tests.harness.modes import each_mode, with_and_without_xla
from tests.harness.ranks import on, slow
from tests.harness.recipes import plain_keras

_IN_DEFAULT_RUN = {
    ("outputs_with_different_divisors", 3, "graph"),
    ("added_losses_that_sum_and_average", 2, "graph"),
    ("sparse_gradients_with_adam", 2, "xla"),
    ("model_that_is_built_by_fit", 1, "graph"),
    ("own_train_step_with_masks", 1, "eager"),
}
_MODES = {"graph": {"jit_compile": False}, "xla": {"jit_compile": True}, "eager": {"run_eagerly": True}}


def cases():
    every = {(name, size, mode) for name in recipes.RECIPES for size, mode in ((1, "xla"), (2, "graph"), (2, "xla"))}
    return [case if case in _IN_DEFAULT_RUN else slow(*case) for case in sorted(every | _IN_DEFAULT_RUN)]


def fit_in_twos(model, *data, **arguments):
    return hvdtrain.fit(model, *data, **arguments, micro_batch_size=2)


@pytest.mark.parametrize(("name", "ranks", "mode"), cases(), indirect=["ranks"])
def test_fit_gives_the_one_process_result(ranks, name, mode):
    options = _MODES[mode]
    reply = ranks.observe(lambda world: recipes.train(fit_in_twos, name, **options))
    assert_all_close(reply.values, plain_keras(name, jit_compile=False))
    assert reply.warnings == []


@on(1)
def test_run_with_dropout_resumes_on_fewer_ranks_with_its_global_batch(ranks, job_of, tmp_path):
    job_of(2).run(runs.train, tmp_path / "resumed", crash_after=5)
    resumed = ranks.run(runs.train, tmp_path / "resumed", micro_batch_size=2, after_step=runs.only_after(4))
    assert_all_close(resumed, ranks.run(runs.train, tmp_path / "whole")[0])


class Counting(layers.Layer):
    def __init__(self):
        super().__init__()
        self.sizes = []

    def call(self, x):
        if tf.executing_eagerly():
            self.sizes.append(len(x))
        return x


@on(1)
def test_model_never_sees_more_than_a_micro_batch(ranks):
    def sizes(world):
        model = compiled(mlp(1, counting := Counting()), run_eagerly=True)
        data = regression(20)
        hvdtrain.fit(model, *data, batch_size=20, micro_batch_size=9, validation_data=data, verbose=0)
        return list(counting.sizes)

    (seen,) = ranks.run(sizes)
    assert max(seen) == 7
    assert seen[-3:] == [6, 7, 7]


@on(1)
@each_mode("wrap")
def test_second_pass_outside_a_step_draws_the_masks_of_the_first(ranks, wrap):
    def output_and_gradient(world):
        drop = hvdtrain.micro_batched(keras.Sequential([keras.Input((50,)), layers.Dropout(0.5)]), 3)

        @wrap
        def passes(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                y = drop(x, training=True)
            return y, tape.gradient(y, x)

        return [[part.numpy() for part in passes(tf.ones((8, 50)))] for _ in range(2)]

    ((first, second),) = ranks.run(output_and_gradient)
    assert_close(first[1], first[0], tolerance=0)
    assert len({row.tobytes() for row in np.concatenate([first[0], second[0]])}) == 16


@on(2)
@pytest.mark.parametrize(
    ("count", "size", "groups"), [(7, 2, [[0, 1, 4], [2, 3, 5, 6]]), slow(5, 1, [[0], [1, 3], [2, 4]])], ids=str
)
@with_and_without_xla
def test_batch_norm_sees_one_micro_batch_of_each_rank_and_moves_once_for_each(ranks, count, size, groups, jit_compile):
    x, y = regression(count)

    def network():
        return compiled(
            mlp(1, layers.BatchNormalization(momentum=0.5)), keras.optimizers.SGD(0.01), jit_compile=jit_compile
        )

    def fit(world):
        hvdtrain.init(strict=False)
        model = network()
        hvdtrain.fit(model, x, y, batch_size=count, micro_batch_size=size, shuffle=False, verbose=0)
        return model.get_weights()

    model = network()
    with tf.GradientTape() as tape:
        loss = sum(tf.reduce_sum((model(x[rows], training=True) - y[rows]) ** 2) for rows in groups) / count
    model.optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    reply = ranks.observe(fit)
    assert_all_close(reply.values, model.get_weights())
    assert "sees one micro-batch at a time" in reply.warnings[0]


@on(2)
def test_tf_random_draws_the_numbers_of_the_whole_batch_in_both_passes(ranks):
    def train(world, size):
        model = compiled(mlp(1, layers.Lambda(lambda x: tf.nn.dropout(x, 0.5))))
        hvdtrain.fit(model, *regression(11), micro_batch_size=size, verbose=0)
        return model.get_weights()

    assert_all_close(ranks.run(train, 2), ranks.run(train, None)[0])


class AlwaysTraining(layers.BatchNormalization):
    def call(self, x):
        return super().call(x, training=True)


@on(2)
def test_batch_norm_that_trains_unasked_does_not_hang_on_unequal_numbers_of_pieces(ranks):
    def fit(world):
        hvdtrain.init(strict=False)
        model, data = compiled(hvdtrain.sync_batch_norm(mlp(1, AlwaysTraining()))), regression(5)
        hvdtrain.fit(model, *data, micro_batch_size=2, validation_data=data, verbose=0)
        with pytest.raises(hvdtrain.InputError, match="give that call training=True"):
            hvdtrain.micro_batched(model, 2)(data[0])
        return model.get_weights()

    assert_identical(ranks.run(fit))


class Tracking(layers.Layer):
    def __init__(self):
        super().__init__()
        self.size = keras.metrics.Mean("size")

    def call(self, h):
        self.size.update_state(tf.reduce_sum(h**2, 1))
        return h


@on(2)
@pytest.mark.parametrize("loss", ["mse", lambda y, p: tf.sqrt(tf.reduce_mean((y - p) ** 2))], ids=["mean", "root"])
def test_metric_that_a_layer_updates_in_micro_batches_counts_the_examples_of_all_ranks(ranks, loss):
    def train(fit):
        model = compiled(mlp(1, Tracking()), loss=loss)
        return fit(model, *regression(12), batch_size=8, shuffle=False, verbose=0).history, model.get_weights()

    reply = ranks.observe(lambda world: train(fit_in_twos))
    assert_all_close(reply.values, train(keras.Model.fit))
    assert reply.warnings == []


class Tempered(keras.Model):
    def __init__(self):
        super().__init__()
        self.inner, self.seen = mlp(), keras.metrics.Sum()

    def call(self, x, temperature):
        self.seen.update_state(tf.ones(tf.shape(x)[:1]))
        return self.inner(x) * temperature


@on(1)
@each_mode("wrap")
def test_second_pass_has_the_weights_and_scalars_of_the_first_and_counts_nothing_twice(ranks, wrap):
    def passes(split):
        model, heat = Tempered(), tf.Variable(0.5)
        model.built, call = True, split(model)

        @wrap
        def step(x):
            with tf.GradientTape() as tape:
                tape.watch(x)
                loss = tf.reduce_sum(call(x, tf.exp(heat)) ** 2)
            model.inner.weights[0].assign(2 * model.inner.weights[0])
            return tape.gradient(loss, [x, heat])

        found = [gradient.numpy() for gradient in step(tf.constant(regression(7)[0]))]
        return found, model.inner.get_weights(), model.seen.result().numpy()

    expected = passes(lambda model: model)
    assert_all_close(ranks.run(lambda world: passes(lambda model: hvdtrain.micro_batched(model, 3))), expected)


@on(1)
def test_gather_in_a_piece_is_refused_outside_a_step_too(ranks):
    error = ranks.error(lambda world: hvdtrain.micro_batched(layers.Lambda(hvdtrain.gather), 2)(tf.ones((4, 1))))
    assert "gather was called inside a micro-batch" in error


class NeverCalled(keras.Model):
    def train_step(self, data):
        return {"loss": tf.reduce_mean(self.layers[1](data[0]))}


@on(1)
@pytest.mark.parametrize(
    ("build", "size", "message"),
    [
        (mlp, 0, "micro_batch_size is 0"),
        (lambda: mlp(1, layers.BatchNormalization()), 2, "sees one micro-batch at a time"),
        (lambda: mlp(1, layers.Lambda(lambda x: x - tf.reduce_mean(x, 0))), 2, "the examples of one micro-batch"),
        (lambda: mlp(1, layers.Lambda(hvdtrain.gather)), 2, "gather was called inside a micro-batch"),
        (lambda: mlp(1, layers.Lambda(keras.random.shuffle, (8,))), 2, "a shuffle along the batch"),
        (lambda: mlp(cls=NeverCalled), 2, "call each network through hvdtrain.micro_batched"),
    ],
)
def test_what_micro_batches_would_get_wrong_is_refused(ranks, build, size, message):
    assert message in ranks.error(lambda world: hvdtrain.fit(compiled(build()), *regression(), micro_batch_size=size))
