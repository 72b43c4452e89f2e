"""What a run stores, and continuing from it."""

import json
import zipfile

import keras
import pytest
import tensorflow as tf
from keras import callbacks

import hvdtrain
from tests.harness.models import assert_all_close, compiled, mlp, regression
from tests.harness.ranks import on


class Crash(callbacks.Callback):
    def __init__(self, after):
        super().__init__()
        self.left = after

    def on_train_batch_begin(self, batch, logs=None):
        if self.left == 0:
            raise InterruptedError
        self.left -= 1


def train(world, folder, *, crash_after=-1, outputs=1, eager=False, more=list, **options):
    model = compiled(mlp(outputs, keras.layers.Dropout(0.3)), metrics=["mae"], run_eagerly=eager)
    arguments = {"batch_size": 6, "epochs": 3, "verbose": 0, "run_dir": folder, "checkpoint_every": 2} | options
    try:
        history = hvdtrain.fit(model, *regression(), callbacks=[Crash(crash_after), *more()], **arguments)
    except InterruptedError:
        return None
    return model.get_weights(), history.history


def lines(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@on(2)
def test_folder_holds_config_records_events_checkpoints_and_the_model(ranks, tmp_path):
    weights, history = ranks.run(train, tmp_path)[0]
    config = json.loads((tmp_path / "config.json").read_text())
    assert (config["format"], config["seed"], config["ranks"], config["batch_size"]) == (1, 7, 2, 6)
    records = lines(tmp_path)
    assert [record["step"] for record in records] == list(range(1, 13))
    first_epoch = sum(size * record["loss"] for size, record in zip((6, 6, 6, 5), records, strict=False)) / 23
    assert first_epoch == pytest.approx(history["loss"][0]) == records[3]["epoch_loss"]
    (events,) = tmp_path.glob("events.out.tfevents.*")
    values = [value for event in tf.compat.v1.train.summary_iterator(str(events)) for value in event.summary.value]
    assert [v.simple_value for v in values if v.tag == "loss"] == [record["loss"] for record in records]
    checkpoints = sorted((tmp_path / "checkpoints").iterdir())
    assert [path.name for path in checkpoints] == [f"stage-0-step-{step:010d}.zip" for step in (8, 10, 12)]
    assert json.loads(zipfile.ZipFile(checkpoints[0]).read("meta.json"))["format"] == 1
    assert_all_close([keras.saving.load_model(tmp_path / "model.keras").get_weights()], weights, tolerance=0)


@on(3)
@pytest.mark.parametrize("eager", [False, True], ids=["graph", "eager"])
def test_run_continues_from_mid_epoch_on_another_number_of_ranks(ranks, one_rank, tmp_path, eager):
    def more():
        return [callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.8)]

    expected = one_rank(train, tmp_path / "whole", eager=eager, more=more)
    one_rank(train, tmp_path / "cut", crash_after=3, eager=eager, more=more)
    ranks.run(train, tmp_path / "cut", crash_after=7, eager=eager, more=more)
    assert_all_close(ranks.run(train, tmp_path / "cut", eager=eager, more=more), expected)
    assert_all_close([lines(tmp_path / "cut")], lines(tmp_path / "whole"))


@on(2)
def test_stateful_callbacks_carry_on(ranks, tmp_path):
    def run(world, folder, **options):
        def more():
            return [
                callbacks.ReduceLROnPlateau(patience=2),
                callbacks.EarlyStopping(patience=4, restore_best_weights=True),
                callbacks.CSVLogger(folder / "log.csv"),
            ]

        return train(world, folder, more=more, epochs=30, validation_data=regression(9, seed=5), **options)

    expected = ranks.run(run, tmp_path / "whole")[0]
    epochs = len(expected[1]["loss"])
    assert epochs < 30
    ranks.run(run, tmp_path / "cut", crash_after=4 * (epochs - 1))
    for _ in ("continued", "finished already"):
        assert_all_close(ranks.run(run, tmp_path / "cut"), expected)
        assert (tmp_path / "cut/log.csv").read_text() == (tmp_path / "whole/log.csv").read_text()


@on(2)
def test_damaged_checkpoint_gives_way_to_the_one_before(ranks, tmp_path):
    expected = ranks.run(train, tmp_path)[0]
    newest = max((tmp_path / "checkpoints").iterdir())
    newest.write_bytes(newest.read_bytes()[:-100])
    reply = ranks.observe(train, tmp_path)
    assert_all_close(reply.values, expected, tolerance=0)
    assert [f"{newest} is damaged" in warning for warning in reply.warnings] == [True]


@on(2)
@pytest.mark.parametrize(
    ("change", "message"),
    [({"batch_size": 5}, "batch_size 6, not 5"), ({"outputs": 2}, "dense_1/kernel float32[8, 1]")],
)
def test_another_run_in_the_folder_is_named_and_left_alone(ranks, tmp_path, change, message):
    ranks.run(train, tmp_path, epochs=1)
    before = contents(tmp_path)
    assert message in ranks.error(train, tmp_path, **change)
    assert contents(tmp_path) == before


@on(1)
def test_folder_with_someone_elses_config_is_refused(ranks, tmp_path):
    (tmp_path / "config.json").write_text('{"mine": 1}')
    assert "was not written by hvdtrain" in ranks.error(train, tmp_path)
    assert contents(tmp_path) == {tmp_path / "config.json": b'{"mine": 1}'}


@on(2)
def test_each_of_two_calls_resumes_its_own_stage(ranks, tmp_path):
    def both(world, folder, crash_after=-1):
        model = mlp(1, keras.layers.Dropout(0.3))
        for frozen, crash in ((True, -1), (False, crash_after)):
            model.layers[1].trainable = not frozen
            arguments = {"batch_size": 6, "verbose": 0, "run_dir": folder, "checkpoint_every": 1}
            hvdtrain.fit(compiled(model), *regression(), callbacks=[Crash(crash)], **arguments)
        return model.get_weights()

    expected = ranks.run(both, tmp_path / "whole")[0]
    assert ranks.error(both, tmp_path / "cut", crash_after=2).startswith("InterruptedError")
    assert_all_close(ranks.run(both, tmp_path / "cut"), expected, tolerance=0)
    assert [line["step"] for line in lines(tmp_path / "cut")] == list(range(1, 9))


@on(1)
def test_two_calls_of_one_epoch_are_one_call_of_two(ranks):
    def run(world, calls):
        model = compiled(mlp(1, keras.layers.Dropout(0.3)))
        for _ in range(calls):
            hvdtrain.fit(model, *regression(), batch_size=6, epochs=2 // calls, verbose=0)
        return model.get_weights()

    assert_all_close(ranks.run(run, 2), ranks.run(run, 1)[0], tolerance=0)
