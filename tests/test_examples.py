import json
import sys

import keras
import numpy as np
import optuna
import pytest
import tensorflow as tf

from tests.harness import digits, processes, shards
from tests.harness.runs import lines


def last_record(name, folder):
    processes.succeed([*processes.HVDTRAIN, "run", "-np", 2, processes.ROOT / f"examples/{name}.py"], cwd=folder)
    return json.loads((folder / "runs" / name / "metrics.jsonl").read_text().splitlines()[-1])


def test_fit_example_learns(tmp_path):
    assert last_record("fit", tmp_path)["val_accuracy"] > 0.9


def test_custom_loop_example_learns(tmp_path):
    assert last_record("custom_loop", tmp_path)["sample_mean"] == pytest.approx(2.0, abs=0.5)


def tuned(folder, rates, earlier=()):
    """The trials of the study, after the example has added one for each learning rate."""
    study = optuna.create_study(study_name="tune", storage=f"sqlite:///{folder}/tune.db")
    study.add_trials(earlier)
    for rate in rates:
        study.enqueue_trial({"width": 32, "learning_rate": rate})
    command = [sys.executable, processes.ROOT / "examples/tune.py", "--trials", len(rates)]
    result = processes.succeed(command, cwd=folder)
    assert f"is {study.best_value:.4f}, with" in result.stdout
    assert "Traceback" not in result.stderr
    return study.trials


@pytest.mark.long
def test_tune_example_prunes_a_trial_that_falls_behind(tmp_path):
    good = optuna.create_trial(value=0.3, intermediate_values=dict.fromkeys(range(10), 0.3))
    _, bad = tuned(tmp_path, [1e-5], [good])
    assert (bad.state.name, list(bad.intermediate_values)) == ("PRUNED", [0, 1, 2])


@pytest.mark.long
def test_tune_example_finishes_a_good_trial(tmp_path):
    good, bad = tuned(tmp_path, [0.03, 1e-5])
    assert (good.state.name, bad.state.name) == ("COMPLETE", "PRUNED")
    assert good.value == good.intermediate_values[9] < 0.3


def resnet50_options(tmp_path):
    images, labels = (digits.arrays()[key][::25] for key in ("x_train", "y_train"))
    pictures = (tf.io.encode_jpeg(image[: 20 + i % 8, :, None]).numpy() for i, image in enumerate(images))
    pairs = zip(pictures, labels.tolist(), strict=True)
    records = [shards.example({"image/encoded": picture, "image/class/label": label}) for picture, label in pairs]
    pattern = shards.write(tmp_path / "shards", records, [7, 5, 4])
    return ["--train", pattern, "--validation", pattern.with_name("train-2"), "--classes", 10, "--image-size", 32]


@pytest.mark.long
def test_resnet50_example_trains_from_shards_in_mixed_precision(tmp_path):
    options = resnet50_options(tmp_path)
    command = [*processes.HVDTRAIN, "run", "-np", 2, processes.ROOT / "examples/resnet50.py", *options]
    processes.succeed([*command, "--batch-size", 16, "--epochs", 2], cwd=tmp_path, XDG_CACHE_HOME=tmp_path, timeout=400)
    first, last = lines(tmp_path / "runs/resnet50")
    assert np.isfinite([first["loss"], last["loss"], last["val_loss"]]).all()
    model = keras.saving.load_model(tmp_path / "runs/resnet50/model.keras")
    assert model.layers[2].layers[2].compute_dtype == "float16"
    rate = model.optimizer._learning_rate
    assert [float(rate(step)) for step in range(3)] == pytest.approx([0, 0.1 * 16 / 256, 0], abs=1e-7)


# tests/hub verifies finetune.py, which needs KerasHub. tune.py starts jobs of its own.
VERIFIED = [path for path in sorted(processes.ROOT.glob("examples/*.py")) if path.stem not in ("finetune", "tune")]


@pytest.mark.long
@pytest.mark.parametrize("path", VERIFIED, ids=lambda path: path.stem)
def test_example_passes_verify_and_writes_nothing(tmp_path, path):
    options = [*resnet50_options(tmp_path), "--batch-size", 16] if path.stem == "resnet50" else []
    (folder := tmp_path / "work").mkdir()
    command = [*processes.HVDTRAIN, "verify", "-np", 2, path, *options]
    printed = processes.succeed(command, cwd=folder, XDG_CACHE_HOME=tmp_path, timeout=900).stdout
    assert "OK: 2 ranks match one rank over 3 steps" in printed
    assert not list(folder.iterdir())
