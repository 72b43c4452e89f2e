"""The optimizer, the tape and batch norm, against plain Keras on the global batches."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtrain
import hvdtrain.compat as hvd
from tests.harness.models import assert_all_close, assert_close, compiled, mlp, regression, seeded
from tests.harness.modes import each_mode
from tests.harness.ranks import on, slow

BATCH = 6
X, Y = regression(4 * BATCH)
TOKENS = np.random.default_rng(0).integers(4, size=(len(X), 3))


def fitted(model, x=X, rank=0, size=1, batch_size=BATCH):
    model.fit(x[rank::size], Y[rank::size], batch_size=batch_size // size, shuffle=False, verbose=0)
    return model.get_weights()


def momentum(rate=0.1):
    return keras.optimizers.SGD(rate, momentum=0.9)


def embedder():
    layers = [keras.Input((3,), dtype="int64"), keras.layers.Embedding(5, 2), keras.layers.Flatten()]
    return seeded(keras.Sequential([*layers, keras.layers.Dense(1)]))


def looped(model, optimizer, x=X, rank=0, size=1, wrap=lambda tape: tape, mode=lambda step: step, dense=False):
    @mode
    def step(features, labels):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(features, training=True) - labels))
        grads = wrap(tape).gradient(loss, model.trainable_variables)
        optimizer.apply(list(map(tf.convert_to_tensor, grads)) if dense else grads, model.trainable_variables)

    for start in range(0, len(x), BATCH):
        step(x[start + rank : start + BATCH : size], Y[start + rank : start + BATCH : size])
    return model.get_weights()


@pytest.mark.parametrize(
    ("options", "compile_options"),
    [
        ({"op": hvd.Sum}, {"jit_compile": True, "experimental_run_tf_function": False}),
        ({"backward_passes_per_step": 2}, {}),
        slow({"backward_passes_per_step": 2}, {"jit_compile": True, "steps_per_execution": 2}),
        slow({"backward_passes_per_step": 2, "op": hvd.Sum}, {"steps_per_execution": 2}),
        slow({"gradient_predivide_factor": 8.0}, {}),
        (
            {"backward_passes_per_step": 2, "average_aggregated_gradients": True, "gradient_predivide_factor": 3.0},
            {"run_eagerly": True},
        ),
    ],
)
def test_plain_fit_has_horovods_meaning(ranks, options, compile_options):
    def train(world):
        hvd.init()
        model = compiled(mlp(), hvd.DistributedOptimizer(momentum(), **options), **compile_options)
        return fitted(model, X, world.rank, world.size), int(model.optimizer.iterations)

    passes = options.get("backward_passes_per_step", 1)
    factor = (ranks.size if "op" in options else 1) * (1 if "average_aggregated_gradients" in options else passes)
    expected = fitted(compiled(mlp(), momentum(0.1 * factor), run_eagerly=True), batch_size=BATCH * passes)
    assert_all_close(ranks.run(train), (expected, 4))


@on(2)
def test_choices_reach_the_loss_scaler_around_the_optimizer(ranks):
    def train(world):
        hvd.init()
        inner = hvd.DistributedOptimizer(momentum(0.025), op=hvd.Sum, backward_passes_per_step=2)
        model = compiled(mlp(), keras.optimizers.LossScaleOptimizer(inner, dynamic_growth_steps=1))
        return fitted(model, X, world.rank, world.size), int(model.optimizer.iterations)

    assert_all_close(ranks.run(train), (fitted(compiled(mlp()), batch_size=2 * BATCH), 4))


@on(2)
def test_passes_between_updates_send_nothing(ranks):
    def count(world):
        from hvdtrain.runtime.watch import arrivals

        hvd.init()
        variable, optimizer = keras.Variable([0.0]), keras.optimizers.SGD(1.0)
        # In the order of the Keras modules, and then with other choices.
        hvd.DistributedOptimizer(optimizer, None, "", "", hvd.Compression.none, False, 1.0, hvd.Sum)
        optimizer.apply([tf.ones(1)], [variable])
        hvd.DistributedOptimizer(optimizer, backward_passes_per_step=3)
        step, seen = tf.function(lambda: optimizer.apply([tf.ones(1) * world.rank], [variable])), []
        # The ranks agree on their gradients as they trace.
        step.get_concrete_function()
        for _ in range(4):
            before = arrivals.counts()["tensors"]
            step()
            seen.append((arrivals.counts()["tensors"] > before, float(variable[0])))
        return seen

    assert ranks.run(count) == [[(False, -2), (False, -2), (True, -3.5), (False, -3.5)]] * 2


@on(2, slow(3))
@pytest.mark.parametrize("as_dense", [False, True])
@pytest.mark.parametrize("through", ["tape", "optimizer"])
def test_sparse_gradients_stay_slices_unless_made_dense(ranks, through, as_dense):
    def train(world):
        hvd.init()
        optimizer, shard = keras.optimizers.Adam(0.1), (TOKENS, world.rank, world.size)
        options = {"sparse_as_dense": as_dense, "gradient_predivide_factor": 2.0}
        if through == "optimizer":
            return looped(embedder(), hvd.DistributedOptimizer(optimizer, **options), *shard)
        return looped(embedder(), optimizer, *shard, lambda tape: hvd.DistributedGradientTape(tape, **options))

    # Adam squares each slice apart, so the two forms have different results.
    assert_all_close(ranks.run(train), looped(embedder(), keras.optimizers.Adam(0.1), TOKENS, dense=as_dense))


def test_tape_in_a_graph_feeds_a_plain_optimizer(ranks):
    def train(world):
        hvd.init()

        def wrap(tape):
            return hvd.DistributedGradientTape(tape, op=hvd.Sum)

        return looped(mlp(), momentum(0.1 / world.size), X, world.rank, world.size, wrap, tf.function)

    assert_all_close(ranks.run(train), looped(mlp(), momentum()))


@on(2)
def test_tape_keeps_structure_and_none_for_each_loss_however_often_a_rank_traces(ranks):
    def differentiate(world):
        hvd.init()
        a, b, x = tf.Variable(1.0), keras.Variable(1.0), tf.constant(1.0)

        @tf.function
        def gradients(_):
            with hvd.DistributedGradientTape(tf.GradientTape(persistent=True)) as tape:
                tape.watch(x)
                first, second = a * x * (world.rank + 1), b * 8 if world.rank else x * 0
            return tape.gradient(first, {"a": a, "b": b, "x": x}), tape.gradient(second, [a, b]), tape.gradient(x, b)

        gradients(0)
        return keras.tree.map_structure(lambda grad: grad and float(grad), gradients(world.rank))

    assert ranks.run(differentiate) == [({"a": 1.5, "b": None, "x": 1.5}, [None, 4.0], None)] * 2


@on(2)
def test_compression_rounds_gradients_to_half_precision(ranks):
    def differentiate(world):
        hvd.init()
        variable, slope = keras.Variable([0.0, 0.0]), tf.constant([1e6, 1e6 / 3])
        with tf.GradientTape() as tape:
            loss = variable * slope
        grad = hvd.DistributedGradientTape(tape, compression=hvd.Compression.fp16).gradient(loss, variable)
        hvd.DistributedOptimizer(keras.optimizers.SGD(1.0), compression=hvd.Compression.fp16).apply([slope], [variable])
        return grad.numpy(), -variable.numpy()

    for found in ranks.run(differentiate)[0]:
        assert 0 < np.abs(found - np.float32([1e6, 1e6 / 3])).max() < 1e6 * 2**-11


@on(2)
def test_what_cannot_have_horovods_meaning_is_refused(ranks):
    def misuse(world):
        hvd.init()
        with pytest.raises(hvdtrain.InputError, match="pass sparse_as_dense=True"):
            looped(embedder(), hvd.DistributedOptimizer(momentum(), backward_passes_per_step=2), TOKENS)
        with pytest.raises(hvdtrain.InputError, match=r"use model\.fit"):
            hvdtrain.fit(compiled(mlp(), hvd.DistributedOptimizer(momentum(), op=hvd.Sum)), X, Y, verbose=0)
        return hvd.allgather_object(world.rank)

    assert ranks.run(misuse) == [[0, 1]] * 2


def test_batch_norm_is_over_all_ranks_also_after_loading(ranks, tmp_path):
    def train(world):
        hvd.init()
        path = tmp_path / f"{world.rank}.keras"
        compiled(mlp(1, hvd.SyncBatchNormalization(momentum=0.5), hvd.SyncBatchNormalization())).save(path)
        model = keras.saving.load_model(path)
        return looped(model, hvd.DistributedOptimizer(momentum()), X, world.rank, world.size, mode=tf.function)

    norm = keras.layers.BatchNormalization
    expected = looped(mlp(1, norm(momentum=0.5), norm()), momentum())
    assert_all_close(ranks.run(train), expected)
    stand_in = type("SyncBatchNormalization", (norm,), {})
    alone = keras.saving.load_model(tmp_path / "0.keras", {"SyncBatchNormalization": stand_in}, compile=False)
    assert_close(looped(alone, momentum()), expected)


@on(2)
@each_mode("mode")
def test_tapes_gradient_can_be_differentiated_again(ranks, mode):
    def slope(world):
        hvd.init()
        w = tf.Variable(2.0)

        def penalised():
            with tf.GradientTape() as outer:
                with tf.GradientTape() as inner:
                    loss = (1 + 2 * world.rank) * w**3
                penalty = hvd.DistributedGradientTape(inner).gradient(loss, w) ** 2
            return hvd.DistributedGradientTape(outer).gradient(penalty, w)

        return float(mode(penalised)())

    # The mean loss is 2 w^3, so the penalty is 36 w^4.
    assert ranks.run(slope) == [144 * 2.0**3] * 2


@on(2)
def test_batch_norm_layers_take_fused_false_as_in_keras_2(ranks):
    def normalise(world):
        hvd.init()
        layers = hvd.SyncBatchNormalization(fused=False), keras.layers.BatchNormalization(-1, fused=False)
        assert layers[1].get_config().keys() == keras.layers.BatchNormalization().get_config().keys()
        return layers[0](X[world.rank :: 2], training=True).numpy(), layers[1](X, training=True).numpy()[
            world.rank :: 2
        ]

    for synchronised, whole in ranks.run(normalise):
        assert_close([synchronised], [whole])


@on(2)
@pytest.mark.parametrize("shapes", [[(2,), (3,)], [(2,), (2, 2)]], ids=["shape", "number"])
def test_ranks_that_train_different_variables_are_told_which(ranks, shapes):
    def train(world):
        hvd.init()
        variables = [keras.Variable(np.zeros(length)) for length in shapes[world.rank]]
        hvd.DistributedOptimizer(momentum()).apply([variable.value for variable in variables], variables)

    assert all("the ranks' variables differ" in error for error in ranks.errors(train))
