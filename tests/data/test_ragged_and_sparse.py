"""Ragged and sparse inputs, targets and outputs, against plain Keras.

There are 17 examples in batches of 8, so the last batch leaves a rank with none. Some rows hold no value.
"""

import functools

import keras
import numpy as np
import pytest
import scipy.sparse
import tensorflow as tf

import hvdtrain
from tests.harness.inputs import KERAS, OURS
from tests.harness.models import assert_all_close, compiled, regression, seeded
from tests.harness.ranks import on, slow
from tests.harness.runs import Crash

X, Y = regression(17)
LENGTHS = [3, 0, 1, 5, 2, 1, 0, 1, 4, 4, 0, 2, 0, 0, 0, 0, 2]
X = X * (np.arange(5) < np.array(LENGTHS)[:, None])
PARTS = [slice(start, start + 8) for start in (0, 8, 16)]


def ragged(rows=slice(None)):
    return tf.RaggedTensor.from_tensor(X[rows, :, None], LENGTHS[rows])


def sparse(rows=slice(None)):
    return tf.sparse.from_dense(X[rows])


def on_sparse(**options):
    """The first kernel gets a sparse gradient, whose slices Adam squares one by one."""
    layers = [keras.Input((5,), sparse=True), keras.layers.Dense(4, "tanh"), keras.layers.Dense(1)]
    return compiled(seeded(keras.Sequential(layers)), keras.optimizers.Adam(0.05), metrics=["mae"], **options)


def to_sparse(**options):
    layers = [keras.Input((1,)), keras.layers.Dense(5)]
    return compiled(seeded(keras.Sequential(layers)), loss=lambda y, out: (tf.sparse.to_dense(y) - out) ** 2, **options)


class PerValue(keras.Model):
    """Maps each value of a ragged or sparse tensor, and returns what `finish` makes of the result."""

    def __init__(self, finish=lambda x: x):
        super().__init__()
        self.finish, self.dense, self.built = finish, keras.layers.Dense(1, "tanh"), True
        self.dense.build((None, 1))
        seeded(self)

    def call(self, x):
        if isinstance(x, tf.SparseTensor):
            return self.finish(x.with_values(self.dense(x.values[:, None])[:, 0]))
        return self.finish(x.with_flat_values(self.dense(x.flat_values)))


def pooled(**options):
    return compiled(PerValue(lambda x: tf.reduce_sum(x, 1)), metrics=["mae"], **options)


def ragged_error(y, prediction):
    return (y.flat_values - prediction.flat_values) ** 2


def ragged_to_ragged(**options):
    return compiled(PerValue(), loss=ragged_error, **options)


def ragged_sum(**options):
    loss = keras.losses.MeanSquaredError(reduction="sum")
    return compiled(PerValue(), keras.optimizers.SGD(0.01), loss=loss, **options)


def sparse_to_sparse(**options):
    return compiled(PerValue(), loss=lambda y, prediction: (y.values - prediction.values)[:, None] ** 2, **options)


def dataset(*columns):
    return tf.data.Dataset.from_tensor_slices(columns).batch(8)


class Matrices(keras.utils.PyDataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return scipy.sparse.csc_array(X[PARTS[index]]), Y[PARTS[index]]


# The model, and the arguments that give the data.
CASES = {
    "scipy": (on_sparse, lambda: (scipy.sparse.csc_matrix(X.astype(float)), Y)),
    "ragged to ragged": (ragged_to_ragged, lambda: (ragged(), -ragged())),
    "sparse to sparse in a dataset": (sparse_to_sparse, lambda: (dataset(sparse(), sparse() * 2),)),
    "sparse": (on_sparse, lambda: (sparse(), Y)),
    "sparse targets": (to_sparse, lambda: (Y, sparse())),
    "scipy in a PyDataset": (on_sparse, lambda: (Matrices(),)),
    "sparse from a generator": (on_sparse, lambda: (((sparse(rows), Y[rows]) for rows in PARTS),)),
    "ragged": (pooled, lambda: (ragged(), Y)),
    "ragged in a dataset": (pooled, lambda: (dataset(ragged(), Y),)),
    "ragged from a generator": (pooled, lambda: (((ragged(rows), Y[rows]) for rows in PARTS),)),
    "sum of ragged losses": (ragged_sum, lambda: (ragged(), -ragged())),
}


def described(outputs):
    """Its type, and every number in it."""
    kind = [isinstance(outputs, kind) for kind in (np.ndarray, tf.RaggedTensor, tf.SparseTensor)]
    return np.flatnonzero(kind), list(map(np.asarray, tf.nest.flatten(outputs, expand_composites=True)))


def use(calls, case, compiling=(), **options):
    (fit, evaluate, predict), (build, data) = calls, CASES[case]
    model, common = build(**dict(compiling)), {"batch_size": 8, "verbose": 0}
    history = fit(model, *data(), shuffle=False, **common, **options).history
    scores, outputs = evaluate(model, *data(), **common), predict(model, data()[0], **common)
    return model.get_weights(), history, scores, described(outputs)


@functools.cache
def plain_keras(case):
    # Keras cannot slice a matrix whose values are not in row order, nor take one from a PyDataset.
    return use(KERAS, "sparse" if "scipy" in case else case)


def require_same(ranks, case, *args, **options):
    reply = ranks.observe(lambda world: use(OURS, case, *args, **options))
    assert_all_close(reply.values, plain_keras(case))
    # Where the user's code gets ragged or sparse micro-batches, every rank runs all of them.
    is_repeated = options.get("micro_batch_size") and CASES[case][0] is not on_sparse
    assert [warning for warning in reply.warnings if not (is_repeated and "the result is right" in warning)] == []


@on(2, slow(3))
@pytest.mark.parametrize("case", [case if at < 3 else slow(case) for at, case in enumerate(CASES)])
def test_fit_evaluate_and_predict_give_the_one_process_result(ranks, case):
    require_same(ranks, case)


@on(2)
@pytest.mark.parametrize(
    "case", ["ragged to ragged", *map(slow, ["sparse to sparse in a dataset", "sparse", "ragged"])]
)
def test_micro_batches_give_the_same_result(ranks, case):
    require_same(ranks, case, micro_batch_size=3)


@pytest.mark.long
@on(2)
@pytest.mark.parametrize("case", ["sparse", "ragged to ragged"])
@pytest.mark.parametrize("compiling", [{"run_eagerly": True}, {"steps_per_execution": 2}], ids=str)
@pytest.mark.parametrize("size", [None, 3])
def test_other_ways_to_run_the_step_give_the_same_result(ranks, case, compiling, size):
    require_same(ranks, case, compiling, micro_batch_size=size)


@pytest.mark.long
@on(2)
@pytest.mark.parametrize("make", [ragged, sparse])
def test_gradient_passes_through_a_micro_batched_call_to_its_input(ranks, make):
    def gradients(size):
        first, second, x = PerValue(), PerValue(), make()

        @tf.function
        def compute():
            with tf.GradientTape() as tape:
                outputs = hvdtrain.micro_batched(second, size)(first(x))
                values = outputs.flat_values[:, 0] if make is ragged else outputs.values
                loss = tf.reduce_sum(values * tf.range(float(sum(LENGTHS))))
            return tape.gradient(loss, first.weights + second.weights)

        return [gradient.numpy() for gradient in compute()]

    assert_all_close(ranks.run(lambda world: gradients(3)), ranks.run(lambda world: gradients(None))[0])


@pytest.mark.long
@on(2)
@pytest.mark.parametrize(
    "options",
    [{"class_weight": {0: 0.5, 1: 3.0}, "validation_split": 0.3}, {"sample_weight": np.arange(17) / 9}],
    ids=["class_weight", "sample_weight"],
)
def test_weights_and_validation_mean_what_they_do_in_keras(ranks, options):
    def train(fit):
        held_out = {} if "validation_split" in options else {"validation_data": (sparse(), Y)}
        given = scipy.sparse.csr_matrix(X), (Y > 0).astype("float32")
        return fit(on_sparse(), *given, batch_size=8, shuffle=False, verbose=0, **options, **held_out).history

    assert_all_close(ranks.run(lambda world: train(hvdtrain.fit)), train(keras.Model.fit))


@on(2)
def test_code_that_pads_a_ragged_batch_pads_the_whole_of_it(ranks):
    def train(fit):
        model = compiled(PerValue(lambda x: tf.reduce_mean(x.to_tensor(), 1)))
        fit(model, ragged(slice(8, 16)), Y[:8], batch_size=8, shuffle=False, verbose=0)
        return model.get_weights()

    reply = ranks.observe(lambda world: train(hvdtrain.fit))
    assert_all_close(reply.values, train(keras.Model.fit))
    assert reply.warnings == []


@pytest.mark.long
@on(2)
@pytest.mark.parametrize("case", ["scipy", "ragged in a dataset"])
def test_run_resumes_on_another_number_of_ranks(ranks, job_of, tmp_path, case):
    def train(world, folder, crash_after):
        build, data = CASES[case]
        options = {"run_dir": folder, "checkpoint_every": 1, "callbacks": [Crash(crash_after)]}
        hvdtrain.fit(model := build(), *data(), batch_size=8, epochs=2, verbose=0, **options)
        return model.get_weights()

    assert "InterruptedError" in ranks.error(train, tmp_path / "cut", 4)
    resumed, whole = job_of(1).observe(train, tmp_path / "cut", 2), ranks.observe(train, tmp_path / "whole", -1)
    assert_all_close(resumed.values, whole.values[0])
    assert resumed.warnings == whole.warnings


@pytest.mark.long
@on(2)
@pytest.mark.parametrize("case", ["sparse", "ragged"])
def test_rank_with_an_empty_shard_changes_nothing(ranks, case):
    def train(world):
        build, data = CASES[case]
        hvdtrain.fit(model := build(), lambda world: dataset(*data()).take(3 * world.rank), verbose=0)
        return model.get_weights()

    assert_all_close(ranks.run(train), plain_keras(case)[0])


@pytest.mark.long
@on(2)
@pytest.mark.parametrize("jit_compile", [False, True])
def test_loop_gets_ragged_slices_with_their_positions(ranks, jit_compile):
    def total(world):
        loop = hvdtrain.Loop(ragged(), state={}, batch_size=8, epochs=1, shuffle=False, verbose=0)

        @loop.step(jit_compile=jit_compile)
        def step(batch):
            return {"mean": batch.mean(batch.data.row_lengths() * batch.positions)}

        return [float(step(batch)["mean"]) for batch in loop]

    assert_all_close(ranks.run(total), [np.mean(LENGTHS[rows] * np.arange(len(LENGTHS[rows]))) for rows in PARTS])
