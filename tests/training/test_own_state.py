"""What users' code gets back when a run resumes: a callback's `state_dict`, and a Loop's `on_start`."""

import collections

import keras
import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf

import hvdtrain
from tests.harness import runs
from tests.harness.ranks import on, slow


class Tally(keras.callbacks.Callback):
    """Resets itself at the start of training and of each epoch, and changes an array in place."""

    def __init__(self, scale=1):
        super().__init__()
        self.scale = scale

    def on_train_begin(self, logs=None):
        self.in_epoch, self.by_epoch, self.by_batch = 0, {}, np.zeros(4)

    def on_epoch_begin(self, epoch, logs=None):
        self.in_epoch = 0

    def on_train_batch_end(self, batch, logs=None):
        self.in_epoch += self.scale
        self.by_batch[batch] += logs["loss"]

    def on_epoch_end(self, epoch, logs=None):
        self.by_epoch[epoch] = self.in_epoch

    def state_dict(self):
        return {"in_epoch": self.in_epoch, "by_epoch": self.by_epoch, "by_batch": self.by_batch}

    def load_state_dict(self, state):
        vars(self).update(state)


class Holder(keras.callbacks.Callback):
    def __init__(self, state=None):
        super().__init__()
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


@on(2)
@pytest.mark.parametrize("crash_after", [7, slow(9)], ids=["in_an_epoch", "between_epochs"])
def test_callbacks_end_as_in_an_uninterrupted_run(ranks, tmp_path, crash_after):
    def attempt(world, folder, **options):
        chiefs, shared = Tally(10), Tally()
        runs.train(world, folder, more=lambda: [hvdtrain.chief_only(chiefs), shared], **options)
        return shared.state_dict(), world.is_chief and chiefs.state_dict()

    whole = ranks.run(attempt, tmp_path / "whole")
    ranks.run(attempt, tmp_path / "cut", crash_after=crash_after)
    np.testing.assert_equal(ranks.run(attempt, tmp_path / "cut", after_step=runs.only_after(crash_after - 1)), whole)
    assert [state["by_epoch"] for state in whole[0]] == [dict.fromkeys(range(3), 4), dict.fromkeys(range(3), 40)]


@on(2)
def test_state_comes_back_with_its_types(ranks, tmp_path):
    state = {
        "plain": [None, True, 2**70, 0.1, -np.inf, np.nan, "größe"],
        (1, "key"): ({3}, (), {"array": 0}),
        "scalars": [np.float32(0.1), np.int8(-3), np.bool_(True)],
        "arrays": [np.arange(6, dtype="uint8").reshape(2, 3).T, np.zeros((0, 2)), np.array(1.5, ml_dtypes.bfloat16)],
    }

    def attempt(world, given):
        holder = Holder(given())
        runs.train(world, tmp_path, more=lambda: [holder], epochs=1)
        return repr(holder.state)

    ranks.run(attempt, lambda: state | {"variable": keras.Variable([1.0]), "tensor": tf.constant([2])})
    expected = state | {"variable": np.array([1], "float32"), "tensor": np.array([2], "int32")}
    assert ranks.run(attempt, dict) == [repr(expected)] * 2


@on(2)
def test_state_that_cannot_be_stored_is_left_out_with_one_warning(ranks, tmp_path):
    def more():
        return [Holder({"recent": [collections.deque()]})]

    (warning,) = ranks.observe(runs.train, tmp_path, more=more).warnings
    assert runs.checkpoint_steps(tmp_path)
    assert "Holder.state_dict()['recent'][0] is a deque, which a checkpoint cannot hold" in warning


@on(2)
def test_callback_that_cannot_get_its_state_back_gets_a_warning(ranks, tmp_path):
    class OneWay(keras.callbacks.Callback):
        state_dict = dict

    (warning,) = ranks.observe(runs.train, tmp_path, epochs=1, more=lambda: [OneWay()]).warnings
    assert "OneWay has no load_state_dict" in warning
    (warning,) = ranks.observe(runs.train, tmp_path, epochs=1, more=lambda: [Holder()]).warnings
    assert "holds no state for Holder" in warning


@on(2)
def test_loops_start_hook_sees_the_chiefs_state_and_later_the_restored_one(ranks, tmp_path):
    def attempt(world, **options):
        total, seen = keras.Variable(100.0 * world.rank + 10, trainable=False), []
        loop = hvdtrain.Loop(np.ones(8), state={"total": total}, steps=5, run_dir=tmp_path, verbose=0, **options)
        loop.on_start(lambda step: seen.append((step, float(total.numpy()), len(loop.history))))
        with pytest.raises(hvdtrain.InputError, match="a function of one argument"):
            loop.on_start(lambda: None)

        @loop.step
        def count(batch):
            total.assign_add(1.0)

        for batch in loop:
            seen.append(batch.step)
            count(batch)
            loop.record(done=1)
        return seen

    assert ranks.run(attempt, stop_at=3) == [[(0, 10, 0), 1, 2, 3]] * 2
    assert ranks.run(attempt) == [[(3, 13, 3), 4, 5]] * 2
    assert ranks.run(attempt) == [[(5, 15, 5)]] * 2
