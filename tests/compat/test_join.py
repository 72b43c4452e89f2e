"""Ranks that take different numbers of steps."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import hvdtrain.compat as hvd
from hvdtrain.runtime.watch import arrivals
from tests.harness.modes import MODES
from tests.harness.ranks import on, slow


@on(2, slow(3))
@pytest.mark.parametrize("through", ["tape", "optimizer"])
@pytest.mark.parametrize("mode", ["eager", "graph", slow("xla")])
def test_joined_rank_adds_zeros_to_the_steps_of_the_others(ranks, mode, through):
    def train(world):
        hvd.init()
        variable, optimizer = keras.Variable([0.0]), keras.optimizers.SGD(1.0)
        if through == "optimizer":
            hvd.DistributedOptimizer(optimizer)

        @MODES[mode]
        def step():
            with tf.GradientTape() as tape:
                loss = variable * -6.0
            tape = hvd.DistributedGradientTape(tape) if through == "tape" else tape
            optimizer.apply(tape.gradient(loss, [variable]), [variable])

        found = []
        for steps in (world.rank + 1, world.size - world.rank):
            for _ in range(steps):
                step()
            last = int(hvd.join())
            hvd.broadcast_variables([variable], last)
            found.append((last, float(variable[0])))
        return found, arrivals.counts()["tensors"]

    # Each step of each rank adds its share of the average.
    total = 6 * sum(range(1, ranks.size + 1)) / ranks.size
    found, counts = zip(*ranks.run(train), strict=True)
    assert found == ([(ranks.size - 1, total), (0, 2 * total)],) * ranks.size
    assert len(set(counts)) == 1


@on(2)
def test_join_in_a_graph_keeps_its_place_among_the_collectives(ranks):
    def reduce(world):
        hvd.init()

        @tf.function
        def program(x):
            slow_input = tf.reduce_max(tf.linalg.matmul(tf.eye(300) * x, tf.eye(300)))
            before = hvd.allreduce(slow_input, op=hvd.Sum, name="before") if world.rank else x * 0
            return before, hvd.join(), hvd.allreduce(x, op=hvd.Sum, name="after")

        return [[float(value) for value in program(tf.constant(world.rank + 2.0))] for _ in range(3)]

    assert ranks.run(reduce) == [[[0, 1, 5]] * 3, [[3, 1, 5]] * 3]


@on(2)
def test_what_a_joined_rank_cannot_answer_is_an_error_even_if_it_was_cached(ranks):
    def misuse(world):
        hvd.init()
        calls = [hvd.allgather, hvd.alltoall, hvd.reducescatter, lambda x: hvd.broadcast(x, 1)]
        for call in calls * 2:
            call(np.ones(2))
        for call in calls if world.rank else ():
            with pytest.raises(tf.errors.FailedPreconditionError, match="not supported with Join"):
                call(np.ones(2))
        return int(hvd.join()), hvd.allgather(world.rank).numpy().tolist(), arrivals.counts()["tensors"]

    first, second = ranks.run(misuse)
    assert first == second
    assert first[:2] == (1, [0, 1])
