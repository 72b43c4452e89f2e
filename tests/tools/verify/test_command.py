"""`hvdtrain verify` as a command."""

import json
import signal
import textwrap

import numpy as np
import pytest

from tests.harness import digits, processes
from tests.harness.jobs import Job

VERIFY = [*processes.HVDTRAIN, "verify"]
ARGUMENTS = ["two words", "-np", "--steps", "", ":", "$HOME"]

# It gives no seed, and has no end.
TRAINING = """
import keras, numpy as np, hvdtrain
world = hvdtrain.init()
x, y = np.random.normal(size=(2, 64, 3)).astype("float32")
model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3)])
model.compile({optimizer}, "mse")
x, y = x[world.rank :: world.size], y[world.rank :: world.size]
model.fit(x, y, batch_size=8 // world.size, shuffle=False, epochs=10**9)
"""
RIGHT = TRAINING.format(optimizer="hvdtrain.DistributedOptimizer(keras.optimizers.Adam())")


def refusal(*words, **options):
    result = processes.run([*VERIFY, *words], **options)
    assert result.returncode == 1, result.stdout + result.stderr
    [line] = result.stderr.splitlines()
    return line


def test_right_script_passes_with_its_arguments_and_neighbours(tmp_path):
    (folder := tmp_path / "my scripts").mkdir()
    (temporary := tmp_path / "tmp").mkdir()
    (folder / "neighbour.py").write_text(f"ARGUMENTS = {ARGUMENTS!r}")
    (tmp_path / "input.json").write_text(json.dumps(ARGUMENTS))
    checks = """
        import json, sys, neighbour
        assert __name__ == "__main__"
        assert sys.argv[1:] == neighbour.ARGUMENTS == json.load(open("input.json"))
    """
    script = processes.script(folder, textwrap.dedent(checks) + RIGHT).relative_to(tmp_path)
    result = processes.succeed([*VERIFY, "-np", 2, "--steps", 2, script, *ARGUMENTS], cwd=tmp_path, TMPDIR=temporary)
    assert result.stdout.splitlines()[-2] == "OK: 2 ranks match one rank over 2 steps"
    assert not result.stderr
    assert not list(temporary.glob("hvdtrain-*"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "no script was given"),
        (["absent.py"], "absent.py is not a file"),
        (["-np", 1, "examples/fit.py"], "-np 1 would compare one rank with itself"),
        (["--steps", 0, "examples/fit.py"], "--steps is 0"),
        (["--seed", -1, "examples/fit.py"], "--seed is -1"),
        (["--timeout", "nan", "examples/fit.py"], "--timeout is nan"),
        (["sh", "-c", "true"], "`sh -c` is not a Python script"),
        (["hvdtrain", "doctor"], "`hvdtrain doctor` does not train"),
    ],
)
def test_bad_arguments_get_one_line(words, message):
    assert message in refusal(*words)


def test_start_under_a_launcher_is_refused():
    assert "already a rank of a job" in refusal("examples/fit.py", OMPI_COMM_WORLD_SIZE=2)


@pytest.mark.long
def test_unchanged_script_is_verified_as_hvdtrain_run_would_run_it(tmp_path):
    source = """
        import numpy as np
        x = np.random.default_rng().normal(size=(23, 4))
        import keras
        model = keras.Sequential([keras.layers.Dense(3), keras.layers.Dropout(0.2), keras.layers.Dense(1)])
        model.compile("adam", "mse")
        model.fit(x, x[:, :1], batch_size=8, epochs=2)
        model.save("model.keras")
    """
    assert "OK" in processes.succeed([*VERIFY, processes.script(tmp_path, source)], cwd=tmp_path).stdout
    assert not (tmp_path / "model.keras").exists()


@pytest.mark.long
def test_wrong_script_exits_with_its_cause(tmp_path):
    processes.script(tmp_path, TRAINING.format(optimizer='"adam"') + "import hvdtrain.compat")
    result = processes.run([*VERIFY, "python", "-m", "script"], cwd=tmp_path)
    assert result.returncode == 1
    assert "Likely cause: the optimizer is not wrapped" in result.stdout, result.stdout + result.stderr


@pytest.mark.long
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("x = 1\nopen('absent')", "fails on one rank (FileNotFoundError at line 2: [Errno 2]"),
        (RIGHT.replace("model.fit", "1 / (1 - world.rank), model.fit"), "fails on 2 ranks (ZeroDivisionError at line"),
        ("import argparse; argparse.ArgumentParser().error('no data')", "exit status 2, after: script.py: error: no d"),
        ("import keras, mpi4py; m = keras.Sequential([keras.layers.Dense(1)]); m.compile('sgd', 'mse');"
         "m.fit(*keras.ops.ones((2, 4, 1)), epochs=10**9)", "does not call hvdtrain.init()"),
        ("import hvdtrain; hvdtrain.init()", "ended without a step"),
    ],
    ids=["crash", "crash on a rank", "exit", "no init", "no step"],
)  # fmt: skip
def test_script_that_cannot_be_compared_gets_one_line(tmp_path, source, message):
    assert message in refusal(processes.script(tmp_path, source), cwd=tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("signalled", [False, True])
def test_script_that_hangs_is_ended_and_leaves_nothing(tmp_path, signalled):
    script = processes.script(tmp_path, "import time; open('mark', 'w'); time.sleep(1000)")
    with Job([*VERIFY, "--timeout", 600 if signalled else 15, script], tmp_path, TMPDIR=tmp_path) as job:
        if signalled:
            job.wait_for_mark()
            job.process.terminate()
        assert job.finish() == (128 + signal.SIGTERM if signalled else 1)
        assert signalled or "has taken no step for 15 s on one rank" in job.output
    assert not list(tmp_path.glob("hvdtrain-*"))


@pytest.mark.long
def test_graph_that_never_returns_is_compared_and_ended(tmp_path):
    loop = """
        import tensorflow as tf

        model.optimizer.build(model.trainable_weights)

        @tf.function
        def train(batches):
            for x, y in batches:
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((model(x) - y) ** 2)
                model.optimizer.apply(tape.gradient(loss, model.trainable_weights))

        train(tf.data.Dataset.from_tensor_slices((x, y)).batch(8 // world.size).repeat())
    """
    script = processes.script(tmp_path, RIGHT.partition("model.fit")[0] + textwrap.dedent(loop))
    with Job([*VERIFY, script], tmp_path) as job:
        assert job.finish(timeout=240) == 0, job.output
        assert "OK: 2 ranks match one rank over 3 steps" in job.output


@pytest.mark.long
def test_workload_passes_and_leaves_its_run_folder_alone(tmp_path):
    np.savez(tmp_path / "digits.npz", **digits.arrays())
    words = ["hvdtrain", "mnist", "--data", "digits.npz", "--batch-size", 32, "--run-dir", "mine"]
    assert "OK: 2 ranks match" in processes.succeed([*VERIFY, *words], cwd=tmp_path).stdout
    assert [path.name for path in tmp_path.iterdir()] == ["digits.npz"]
