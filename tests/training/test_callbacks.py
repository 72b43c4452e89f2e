import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import callbacks

import hvdtrain
from tests.harness.models import assert_all_close, compiled, mlp, regression
from tests.harness.ranks import on


def train(fit, chosen, epochs=12, **options):
    model = compiled(mlp())
    arguments = {"batch_size": 11, "shuffle": False, "verbose": 0, "validation_data": regression(10, seed=5)}
    history = fit(model, *regression(), epochs=epochs, callbacks=chosen, **arguments | options)
    return model.get_weights(), history.history


def deciders():
    return [
        callbacks.ReduceLROnPlateau(patience=1, factor=0.5, verbose=1),
        callbacks.EarlyStopping(patience=3, restore_best_weights=True, verbose=1),
    ]


@pytest.mark.parametrize("everywhere", [True, False], ids=["on_all_ranks", "on_the_chief"])
def test_early_stopping_and_plateau_act_as_in_one_process(ranks, everywhere):
    expected = train(keras.Model.fit, deciders())
    assert len(expected[1]["loss"]) < 12
    assert len(set(expected[1]["learning_rate"])) > 1
    reply = ranks.observe(lambda world: train(hvdtrain.fit, deciders() if everywhere or world.is_chief else []))
    assert_all_close(reply.values, expected)
    assert ["early stopping" in printed for printed in reply.printed] == [True] + [False] * (ranks.size - 1)


@on(3)
def test_files_are_written_once(ranks, tmp_path):
    def on_rank(world):
        folder = tmp_path / str(world.rank)
        folder.mkdir()
        train(
            hvdtrain.fit,
            [
                callbacks.ModelCheckpoint(folder / "{epoch}.keras"),
                callbacks.CSVLogger(folder / "log.csv"),
                callbacks.TensorBoard(str(folder / "board")),
            ],
            epochs=2,
        )
        return sorted(path.name for path in folder.iterdir())

    assert ranks.run(on_rank) == [["1.keras", "2.keras", "board", "log.csv"], [], []]
    assert len((tmp_path / "0/log.csv").read_text().splitlines()) == 3
    assert len(list((tmp_path / "0/board/train").glob("events*"))) == 1


@on(3)
def test_log_key_added_on_the_chief_alone_reaches_every_history(ranks):
    def on_rank(world):
        add = callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: world.is_chief and logs.update(extra=epoch))
        return train(hvdtrain.fit, [add], epochs=2)[1]["extra"]

    assert ranks.run(on_rank) == [[0, 1]] * 3


class StopInMidEpoch(callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.seen = []

    def on_train_batch_end(self, batch, logs=None):
        self.seen.append((batch, logs["loss"]))
        self.model.stop_training = len(self.seen) == 5


@on(3)
def test_batch_callback_on_one_rank_sees_global_logs_and_stops_all(ranks):
    def on_rank(world):
        watcher = StopInMidEpoch()
        return train(hvdtrain.fit, [watcher] if world.rank == 2 else []), world.comm.bcast(watcher.seen, 2)

    watcher = StopInMidEpoch()
    assert_all_close(ranks.run(on_rank), (train(keras.Model.fit, [watcher]), watcher.seen))


@on(2)
def test_hooks_are_called_in_keras_order(ranks):
    def order(fit):
        calls, spy = [], callbacks.Callback()
        for hook in [name for name in dir(spy) if name.startswith(("on_train", "on_test", "on_epoch"))]:
            setattr(spy, hook, lambda *args, hook=hook, **_: calls.append((hook, [a for a in args if type(a) is int])))
        train(fit, [spy], epochs=2)
        return calls

    assert ranks.run(lambda world: order(hvdtrain.fit)) == [order(keras.Model.fit)] * 2


class Growing(keras.utils.PyDataset):
    """Its targets change with a callback's `level`, and with each of its own epochs."""

    level = epochs = 0

    def __len__(self):
        return 4

    def __getitem__(self, index):
        x, y = regression(6, seed=index)
        return x, y + 0.3 * self.level - 0.2 * self.epochs

    def on_epoch_end(self):
        self.epochs += 1


@on(2)
@pytest.mark.parametrize("kind", ["py_dataset", "dataset"])
def test_callback_may_change_the_data_at_the_start_of_an_epoch(ranks, kind):
    def run(fit):
        level, batches, model = tf.Variable(0.0), Growing(), compiled(mlp())
        dataset = tf.data.Dataset.from_tensor_slices(regression()).batch(6).map(lambda x, y: (x, y + 0.3 * level))

        def begin(epoch, logs):
            batches.level = epoch + 1
            level.assign(epoch + 1)

        chosen = [callbacks.LambdaCallback(on_epoch_begin=begin)]
        fit(model, dataset if kind == "dataset" else batches, epochs=3, callbacks=chosen, shuffle=False, verbose=0)
        return model.get_weights()

    assert_all_close(ranks.run(lambda world: run(hvdtrain.fit)), run(keras.Model.fit))


@on(2)
def test_backup_and_restore_continues_on_every_rank(ranks, tmp_path):
    def interrupt(epoch, logs):
        if epoch == 2:
            raise InterruptedError

    def on_rank(world):
        with pytest.raises(InterruptedError):
            train(
                hvdtrain.fit,
                [callbacks.BackupAndRestore(str(tmp_path)), callbacks.LambdaCallback(on_epoch_begin=interrupt)],
            )
        weights, history = train(hvdtrain.fit, [callbacks.BackupAndRestore(str(tmp_path))], epochs=4)
        return weights, np.array(history["loss"])

    weights, history = train(keras.Model.fit, [], epochs=4)
    assert_all_close(ranks.run(on_rank), (weights, np.array(history["loss"][2:])))
