"""Each operation and its gradient, against `horovod.tensorflow` in the same ranks, and against NumPy."""

import itertools
import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtrain.compat as hvd
from hvdtrain import InputError
from tests.harness.models import assert_close
from tests.harness.modes import MODES, each_mode
from tests.harness.ranks import on, slow

TYPES = ["uint8", "int8", "int32", "int64", "float16", "float32"]


def engine():
    import horovod.tensorflow

    return horovod.tensorflow


def plain(values):
    return keras.tree.map_structure(np.asarray, values)


def drawn(rank, shape, dtype="float32"):
    """Small enough for the sum of three ranks to fit into int8."""
    return np.random.default_rng(rank).uniform(0 if dtype == "uint8" else -40, 40, shape).astype(dtype)


def assert_same(found, expected):
    for one, other in zip(keras.tree.flatten(found), keras.tree.flatten(expected), strict=True):
        np.testing.assert_array_equal(one, other, strict=True)


def with_gradients(rank, call, inputs):
    """The results, and the gradients of a loss that weights each of their entries differently on each rank."""
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        results = keras.tree.flatten(call(*inputs))
        floats = [tf.reshape(result, [-1]) for result in results if result.dtype.is_floating]
        loss = tf.add_n([tf.reduce_sum(r * tf.cumsum(tf.ones_like(r))) * (rank + 1) for r in floats])
    return results, tape.gradient(loss, inputs)


@on(2)
@pytest.mark.parametrize("mode", ["eager", slow("graph"), "xla"])
def test_scale_factors_round_as_in_the_engine(ranks, mode):
    def scale(world):
        hvd.init()
        tensors = [tf.constant(drawn(world.rank, (41, 3), dtype)) for dtype in TYPES]
        factors = [
            {"prescale_factor": 0.7},
            {"postscale_factor": 0.7},
            {"prescale_factor": 0.3, "postscale_factor": 2.9},
        ]

        def results(module):
            # The engine's reduce-scatter lacks the types of 8 bits.
            calls = [(module.allreduce, t) for t in tensors] + [(module.reducescatter, t) for t in tensors[2:]]
            cases = itertools.product(calls, [module.Sum, module.Average], factors)
            return [call(tensor, op=op, **options) for (call, tensor), op, options in cases]

        return plain(MODES[mode](lambda: results(hvd))()), plain(results(engine()))

    for found, expected in ranks.run(scale):
        assert_same(found, expected)


@on(2)
def test_slices_are_averaged_and_refused_as_in_the_engine(ranks):
    def reduce(world):
        hvd.init()

        def results(module, dtype):
            dense = tf.constant(drawn(world.rank, (2, 3), dtype))
            slices = tf.IndexedSlices(dense, tf.constant([0, world.rank + 1]))
            for op in (hvd.Min, hvd.Max, hvd.Product, hvd.Adasum):
                with pytest.raises(NotImplementedError):
                    module.grouped_allreduce([tf.IndexedSlices([dense], slices.indices), dense], op=int(op))
            first, mean = module.grouped_allreduce([slices, dense])
            alone = module.allreduce(slices, op=module.Sum)
            return first.values, first.indices, mean, alone.values

        return [plain([results(module, dtype) for dtype in TYPES]) for module in (hvd, engine())]

    for found, expected in ranks.run(reduce):
        assert_same(found, expected)


@each_mode("mode")
def test_reducescatter_and_grouped_forms_have_the_engines_results_and_gradients(ranks, mode):
    def differentiate(world):
        hvd.init()
        x, y, rows = (tf.constant(drawn(world.rank, shape)) for shape in [(5, 2), (1,), (world.rank + 1, 3)])

        def results(module):
            cases = [
                (module.reducescatter, [x]),
                (lambda x: module.reducescatter(x, op=module.Sum, prescale_factor=0.5, postscale_factor=3.0), [x]),
                (lambda *both: module.grouped_reducescatter(both, op=module.Sum), [x, y]),
                (lambda *both: module.grouped_allgather(both), [rows, x]),
            ]
            return [with_gradients(world.rank, call, inputs) for call, inputs in cases]

        return plain(mode(lambda: results(hvd))()), plain(results(engine()))

    replies = ranks.run(differentiate)
    for found, expected in replies:
        assert_close(keras.tree.flatten(found), keras.tree.flatten(expected))
    mean = np.mean([drawn(rank, (5, 2)) for rank in range(ranks.size)], 0)
    assert_close([found[0][0][0] for found, _ in replies], np.array_split(mean, ranks.size))


@on(2)
def test_gradients_pass_through_a_function_of_open_shape_and_can_be_differentiated_again(ranks):
    def differentiate(world):
        hvd.init()
        x = tf.constant(drawn(world.rank, (4, 2)) / 40)

        def curvature(call):
            with tf.GradientTape() as outer:
                outer.watch(x)
                slope = with_gradients(world.rank, lambda x: call(x) ** 2, [x])[1][0]
                steepness = slope**2
            return slope, outer.gradient(steepness, x)

        def calls(module):
            return [module.allgather, module.reducescatter, module.alltoall, lambda x: module.broadcast(x, 1)]

        def opened(call):
            return tf.function(lambda x: call(x), input_signature=[tf.TensorSpec([None, 2])])

        traced = map(opened, calls(hvd))
        slopes = [with_gradients(world.rank, lambda x, call=call: call(x) ** 2, [x])[1][0] for call in traced]
        return plain([slopes, list(map(curvature, calls(hvd))), list(map(curvature, calls(engine())))])

    for slopes, found, expected in ranks.run(differentiate):
        assert_close(found, expected)
        assert_close(slopes, [slope for slope, _ in expected])


@on(2)
def test_empty_tensors_other_types_and_mismatches_fare_as_in_the_engine(ranks):
    def send(world):
        hvd.init()
        doubles = [tf.ones((2, 3), tf.float64), tf.ones(4, tf.float64)]

        def results(module):
            for call in (module.allreduce, module.allgather, module.reducescatter, module.alltoall):
                for odd in (tf.ones((2, world.rank + 1)), tf.ones(2, tf.int32 if world.rank else tf.float32)):
                    with pytest.raises(tf.errors.FailedPreconditionError, match="Mismatched"):
                        call(odd)
            found = [module.alltoall(tf.ones((2, 0))), module.alltoall(tf.ones((world.rank, 2)), [0, world.rank])]
            for dtype in [*TYPES, "bool", "uint16", "int16"]:
                own = tf.cast([world.rank, 1], dtype)
                found += [module.grouped_allgather([own, own[world.rank :]]), module.broadcast(own, 1)]
            with tf.GradientTape() as tape:
                tape.watch(doubles)
                first = module.grouped_reducescatter(doubles)[0]
            return found, tf.cast(tape.gradient(first, doubles[0], tf.ones((1, 3))), tf.float64)

        return plain([results(hvd), results(engine())])

    for found, expected in ranks.run(send):
        assert_same(found, expected)


@on(2)
def test_reducescatter_takes_the_keras_modules_order_and_compression(ranks):
    def scatter(world):
        hvd.init()
        x = [1e6, 1e6 / 3, 2.0**world.rank]
        calls = [hvd.keras.reducescatter(x, "name", hvd.Sum), hvd.reducescatter(x, "name"), hvd.reducescatter(x, "")]
        return plain([*calls, hvd.reducescatter(value=x, compression=hvd.Compression.fp16)])

    (total, mean, same, halved), second = ranks.run(scatter)
    assert_same([total, mean, same], [np.float32([2e6, 2e6 / 3]), *[np.float32([1e6, 1e6 / 3])] * 2])
    assert 0 < abs(halved[1] - mean[1]) < 1e6 * 2**-11
    assert [part.tolist() for part in second[:3]] == [[3], [1.5], [1.5]]


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_alltoall_has_the_engines_results_and_gradient(ranks, mode):
    def splits_of(rank, size):
        return [(rank + receiver) % 3 for receiver in range(size)]

    def differentiate(world):
        hvd.init()
        splits = splits_of(world.rank, world.size)
        uneven, even = (tf.constant(drawn(world.rank, (n, 2))) for n in (sum(splits), world.size * (world.rank + 1)))

        def results(module):
            typed = [module.alltoall(tf.cast(tf.abs(even), dtype)) for dtype in [*TYPES, "bool", "uint16"]]
            cases = [(lambda x: module.alltoall(x, splits), [uneven]), (module.alltoall, [even])]
            return [with_gradients(world.rank, call, inputs) for call, inputs in cases], typed

        return plain(MODES[mode](lambda: results(hvd))()), plain(results(engine()))

    everyone = [splits_of(rank, ranks.size) for rank in range(ranks.size)]
    parts = [np.split(drawn(rank, (sum(own), 2)), np.cumsum(own)) for rank, own in enumerate(everyone)]
    for rank, (found, expected) in enumerate(ranks.run(differentiate)):
        assert_same(found, expected)
        received, lengths = found[0][0][0]
        assert_same(received, np.concatenate([own[rank] for own in parts]))
        assert lengths.tolist() == [own[rank] for own in everyone]


@on(2)
def test_alltoall_checks_its_splits_and_gives_unsent_rows_no_gradient(ranks):
    def send(world):
        hvd.init()
        x = tf.ones(3)
        for splits in ([2, 2], [-1, 2], [1], None):
            for call in (hvd.alltoall, tf.function(hvd.alltoall)):
                with pytest.raises(tf.errors.InvalidArgumentError, match="must be 2 numbers" if splits else "evenly"):
                    call(x, splits)
        return with_gradients(world.rank, lambda x: hvd.alltoall(x, [1, 1]), [x])[1][0].numpy().tolist()

    assert ranks.run(send) == [[1, 2, 0], [2, 4, 0]]


@on(2)
def test_alltoall_and_join_are_refused_under_xla_and_keras_goes_on_without_it(ranks):
    def compile_them(world):
        hvd.init()
        for name, call in {"alltoall": lambda: hvd.alltoall(tf.ones(2)), "join": hvd.join}.items():
            with pytest.raises(tf.errors.OpError, match=f"{name} does not work under XLA; set jit_compile=False"):
                MODES["xla"](call)()
        model = keras.Sequential([keras.Input((1,)), keras.layers.Lambda(hvd.alltoall, output_shape=(1,))])
        model.compile(jit_compile=True)
        return model.predict(np.float32([[1], [2]]) + 10 * world.rank, verbose=0).tolist()

    reply = ranks.observe(compile_them)
    assert reply.values == [[[1], [11]], [[2], [12]]]
    assert "alltoall does not work under XLA" in reply.warnings[0]


@on(2)
@each_mode("mode")
def test_broadcast_in_place_overwrites_variables_and_returns_their_values(ranks, mode):
    def overwrite(world):
        hvd.init()
        variables = [tf.Variable([world.rank == 1]), keras.Variable(np.full((2, 1), world.rank + 4.0, "float32"))]
        return plain([mode(lambda: hvd.broadcast_(variables, 1))(), [variable.numpy() for variable in variables]])

    for both in ranks.run(overwrite):
        assert_same(both, [[np.array([True]), np.full((2, 1), 5, "float32")]] * 2)


def adasum(vectors):
    if len(vectors) == 1:
        return vectors[0]
    a, b = (adasum(half).astype(float) for half in (vectors[: len(vectors) // 2], vectors[len(vectors) // 2 :]))
    return (1 - np.vdot(a, b) / (2 * np.vdot(a, a))) * a + (1 - np.vdot(a, b) / (2 * np.vdot(b, b))) * b


@on(2, slow(4))
@each_mode("mode")
def test_adasum_combines_each_tensor_by_itself(ranks, mode):
    shapes = [(3, 2), (5,)]

    def combine(world):
        hvd.init()
        tensors = [tf.constant(drawn(world.rank, shape) / 40) for shape in shapes]
        variables = [tf.Variable(tf.zeros(shape)) for shape in shapes]

        def results(module):
            return with_gradients(
                world.rank, lambda *all: [module.allreduce(t, op=module.Adasum) for t in all], tensors
            )

        def ours():
            with tf.GradientTape() as tape:
                loss = tf.add_n([tf.reduce_sum(v * t) for v, t in zip(variables, tensors, strict=True)])
            taped = hvd.DistributedGradientTape(tape, op=hvd.Adasum).gradient(loss, variables)
            return results(hvd), hvd.grouped_allreduce(tensors, op=hvd.Adasum), taped

        return plain(mode(ours)()), plain(results(engine()))

    expected = [adasum([drawn(rank, shape) / 40 for rank in range(ranks.size)]) for shape in shapes]
    for (single, grouped, taped), engines in ranks.run(combine):
        assert_close(keras.tree.flatten(single), keras.tree.flatten(engines))
        assert_close([*single[0], *grouped, *taped], expected * 3)


@on(2)
@pytest.mark.parametrize(("mode", "passes"), [("eager", 1), ("graph", 2), slow("xla", 1)])
def test_adasum_optimizer_combines_the_ranks_own_updates(ranks, mode, passes):
    def gradient(rank, step):
        return drawn(10 * rank + step, (4,)) / 40

    def train(world):
        hvd.init()
        variable, optimizer = keras.Variable(np.ones(4, "float32")), keras.optimizers.SGD(0.1, momentum=0.5)
        options = {"backward_passes_per_step": passes, "average_aggregated_gradients": True}
        hvd.DistributedOptimizer(optimizer, op=hvd.Adasum, **options)
        step = MODES[mode](lambda grad: optimizer.apply([grad], [variable]))
        for number in range(3 * passes):
            step(tf.constant(gradient(world.rank, number // passes)))
        return variable.numpy()

    weights, velocities = np.ones(4), [np.zeros(4)] * 2
    for step in range(3):
        velocities = [0.5 * velocities[rank] - 0.1 * gradient(rank, step) for rank in range(2)]
        weights = weights + adasum(velocities)
    assert_close(ranks.run(train), [weights] * 2)


@on(3)
def test_adasum_is_refused_unless_the_ranks_are_a_power_of_two(ranks):
    def combine(world):
        hvd.init()
        hvd.allreduce(1.0, op=hvd.Adasum)

    assert "Adasum on 3 ranks; use a power of two" in ranks.error(combine)


@on(2)
def test_timeline_has_the_exchanges_between_its_start_and_its_stop(ranks, tmp_path):
    def record(world):
        hvd.init()
        if world.rank == 0:
            with pytest.raises(InputError, match="cannot write the timeline"):
                hvd.start_timeline(tmp_path / "missing" / "timeline.json")
        hvd.stop_timeline()
        hvd.allgather([1])
        hvd.start_timeline(tmp_path / "timeline.json", mark_cycles=True)
        for _ in range(3):
            hvd.reducescatter([1.0, 2.0])
        hvd.stop_timeline()
        hvd.broadcast(1, 0)

    ranks.run(record)
    names = {event.get("name") for event in json.loads((tmp_path / "timeline.json").read_text())}
    assert {"REDUCESCATTER", "CYCLE_START"} <= names
    assert not {"ALLGATHER", "BROADCAST"} & names
