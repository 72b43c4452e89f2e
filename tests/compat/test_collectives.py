import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtrain.compat as hvd
from hvdtrain import InputError
from tests.harness.models import assert_all_close, assert_close, mlp
from tests.harness.modes import each_mode
from tests.harness.ranks import on

modes = each_mode("mode")


def plain(values):
    return keras.tree.map_structure(np.asarray, values)


def own(rank):
    return np.array([[1.0, -2.0], [3.0, 0.5]], "float32") * (rank + 1) + rank


@modes
def test_reductions_equal_numpy(ranks, mode):
    def reduce(world):
        hvd.init()
        x = tf.constant(own(world.rank))
        calls = [{}, *({"op": op} for op in (hvd.Sum, hvd.Min, hvd.Max, hvd.Product)), {"average": False}]
        calls.append({"prescale_factor": 0.5, "postscale_factor": 6.0, "name": "a/b:0"})
        return plain(mode(lambda: [hvd.allreduce(x, **options) for options in calls])())

    every = np.stack([own(rank) for rank in range(ranks.size)])
    kinds = [np.mean, np.sum, np.min, np.max, np.prod, np.sum]
    assert_all_close(ranks.run(reduce), [*(kind(every, axis=0) for kind in kinds), 3 * every.mean(0)])


@on(2)
def test_each_modules_positional_arguments_and_python_values(ranks):
    def call(world):
        hvd.init()
        x = world.rank + 1.0
        reduced = [hvd.allreduce(x, False), hvd.allreduce(x, "name"), hvd.keras.allreduce(x, None, False, 2.0)]
        reduced += [hvd.allreduce(value=[x, 2 * x]), hvd.allreduce(world.rank + 2), hvd.allreduce(keras.Variable(x))]
        gathered = [hvd.allgather(x), hvd.allgather([x > 1])]
        gathered.append(hvd.allgather(value=np.full((2 * world.rank, 1), 7)))
        shared = [hvd.broadcast(world.rank + 5, 1, "epoch"), hvd.broadcast(value=[x > 1], root_rank=0)]
        return [[tensor.numpy().tolist() for tensor in part] for part in (reduced, gathered, shared)]

    expected = [[3, 1.5, 6, [1.5, 3], 2, 1.5], [[1, 2], [False, True], [[7], [7]]], [6, [False]]]
    assert ranks.run(call) == [expected] * 2


@on(2)
@modes
def test_group_keeps_types_and_slices_and_does_not_overflow(ranks, mode):
    def reduce(world):
        hvd.init()
        slices = tf.IndexedSlices(tf.fill((world.rank + 1, 2), 4.0), tf.range(world.rank + 1), tf.constant([3, 2]))
        dense = [tf.constant([200 + 2 * world.rank], dtype) for dtype in (tf.uint8, tf.bfloat16, tf.float64, tf.int64)]
        given = [*dense, tf.constant([40000], tf.float16), tf.constant([1.0]), tf.constant([3.0 * world.rank])]
        *results, sparse = mode(lambda: hvd.grouped_allreduce([*given, slices]))()
        assert [result.dtype for result in results] == [tensor.dtype for tensor in given]
        halved = mode(lambda: hvd.allreduce([1e6, 1e6 / 3], compression=hvd.Compression.fp16))().numpy()
        assert 0 < abs(halved[1] - np.float32(1e6 / 3)) < 1e6 * 2**-11
        assert hvd.grouped_allreduce([]) == []
        return [float(result[0]) for result in results], sparse.values.numpy().tolist(), sparse.indices.numpy().tolist()

    assert ranks.run(reduce) == [([201, 201, 201, 201, 40000, 1, 1.5], [[2, 2]] * 3, [0, 0, 1])] * 2


@modes
def test_gradients_are_those_of_horovods_own_operations(ranks, mode):
    def differentiate(world):
        import horovod.tensorflow as stock

        hvd.init()
        x, rows = tf.constant(own(world.rank)), tf.ones((world.rank + 1, 2))

        def gradients(module):
            with tf.GradientTape(persistent=True) as tape:
                tape.watch([x, rows])
                results = [module.allreduce(x), module.allreduce(x, op=module.Sum, prescale_factor=0.25)]
                results += [module.broadcast(x, world.size - 1), module.grouped_allreduce([x, x * x])[1]]
                results.append(module.allgather(rows))
                ramps = [tf.reshape(tf.range(float(r.shape[1])), [1, -1]) + tf.cumsum(tf.ones_like(r)) for r in results]
                losses = [tf.reduce_sum(r * ramp) * (world.rank + 1) for r, ramp in zip(results, ramps, strict=True)]
            return [tape.gradient(loss, source) for loss, source in zip(losses, [x, x, x, x, rows], strict=True)]

        return plain(mode(lambda: gradients(hvd))()), plain(gradients(stock))

    for found, expected in ranks.run(differentiate):
        assert_close(found, expected)


def test_objects_of_any_kind_cross_ranks(ranks):
    def send(world):
        hvd.init()
        rank = world.rank
        function = hvd.broadcast_object(lambda: rank, world.size - 1)
        return function(), hvd.allgather_object({"rank": world.rank}, name="ranks")

    assert ranks.run(send) == [(ranks.size - 1, [{"rank": rank} for rank in range(ranks.size)])] * ranks.size


@on(2)
def test_variables_are_broadcast_in_a_branch_of_a_graph(ranks):
    def broadcast(world):
        hvd.init()
        model, optimizer, count = mlp(), keras.optimizers.SGD(0.1 + world.rank), tf.Variable(world.rank)
        model.set_weights([weight + world.rank for weight in model.get_weights()])
        assert keras.tree.flatten(optimizer.variables) == optimizer.variables() == list(optimizer.variables)

        def send():
            hvd.broadcast_variables(model.variables, root_rank=1)
            hvd.broadcast_variables(iter([*optimizer.variables(), count]), 1)

        step = tf.function(lambda first: tf.cond(first, send, lambda: None))
        step(tf.constant(False))
        assert int(count) == world.rank
        step(tf.constant(True))
        return [*model.get_weights(), optimizer.learning_rate.numpy(), count.numpy()]

    assert_all_close(ranks.run(broadcast), [*(weight + 1 for weight in mlp().get_weights()), 1.1, 1])


@on(2)
def test_unusable_values_are_refused_and_the_job_goes_on(ranks):
    def misuse(world):
        hvd.init()
        slices = tf.IndexedSlices(tf.ones((1, 1)), tf.constant([0]))
        for call, message in [
            (lambda: hvd.broadcast(1, 2), "the ranks are 0 to 1"),
            (lambda: hvd.broadcast("text", 0), "use hvd.broadcast_object"),
            (lambda: hvd.allgather({"a": 1}), "dict cannot be made a tensor"),
            (lambda: hvd.allreduce(True), "cast them to int32"),
            (lambda: hvd.allreduce(keras.Input((1,))), "not a symbolic tensor"),
            (lambda: hvd.allreduce(slices, op=hvd.Max), "tf.convert_to_tensor"),
            (lambda: hvd.allreduce(1, op=hvd.Adasum), "cast it to a floating-point type"),
            (lambda: hvd.reducescatter(1.0), "give it that axis"),
            (lambda: hvd.alltoall([1, 2], [0.5, 0.5]), "one whole number for each rank"),
            (lambda: hvd.broadcast_object(1, session=object()), "sessions; call broadcast_object without"),
            (tf.function(lambda: hvd.allgather_object(1), autograph=False), "call it outside"),
        ]:
            with pytest.raises(InputError, match=message):
                call()
        return float(hvd.allreduce(1.0, op=hvd.Sum))

    assert ranks.run(misuse) == [2, 2]


@on(2)
def test_calls_with_different_names_may_come_in_any_order_in_a_graph(ranks):
    def reduce(world):
        hvd.init()

        @tf.function(autograph=False)
        def twice(values):
            names = sorted(values, reverse=bool(world.rank))
            return {name: hvd.allreduce(hvd.allreduce(values[name], name=name), name=name) for name in names}

        return plain(twice({"a": tf.constant(1.0 + world.rank), "b": tf.constant(10.0 * world.rank)}))

    assert ranks.run(reduce) == [{"a": 1.5, "b": 5}] * 2
