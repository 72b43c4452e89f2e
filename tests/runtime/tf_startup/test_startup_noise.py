"""What a job prints: our lines and real warnings, and none of TensorFlow's start-up messages."""

import sys

import pytest

from tests.harness import processes

SCRIPT = """
    import sys
    import warnings

    import keras
    import numpy as np
    import tensorflow as tf

    import hvdtrain

    world = hvdtrain.init(seed=0)
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile(hvdtrain.DistributedOptimizer(keras.optimizers.Adam()), "mse")
    hvdtrain.fit(model, np.ones((8, 2)), np.ones((8, 1)), batch_size=4)
    if world.is_chief:
        tf.print("from a graph", end="\\n\\n")
        print("E0000 00:00:1.0 1 cuda.cc:1] failed call to cuInit: SYSTEM_DRIVER_MISMATCH", file=sys.stderr)
        warnings.showwarning("the script's own", UserWarning, "mine.py", 1)
"""


def test_script_that_imports_keras_first_prints_only_its_own_lines(tmp_path):
    result = processes.succeed([*processes.HVDTRAIN, "run", "-np", 2, processes.script(tmp_path, SCRIPT)], cwd=tmp_path)
    assert result.stderr.splitlines() == [
        "from a graph",
        "",
        "E0000 00:00:1.0 1 cuda.cc:1] failed call to cuInit: SYSTEM_DRIVER_MISMATCH",
        "mine.py:1: UserWarning: the script's own",
    ]


@pytest.mark.parametrize(
    "line",
    [
        "I0000 00:00:1.0 1 port.cc:153] oneDNN custom operations are on.",
        "E0000 00:00:1.0 1 util.cc:131] oneDNN supports DT_INT64 only on platforms with AVX-512.",
    ],
)
def test_messages_show_only_if_the_user_asks_for_them(line):
    command = [*processes.HVDTRAIN, "run", "-np", 1, "sh", "-c", f"echo '{line}' >&2"]
    assert processes.succeed(command).stderr == ""
    assert processes.succeed(command, TF_CPP_MIN_LOG_LEVEL=0).stderr == f"{line}\n"


def test_warning_is_one_line_that_pythons_filters_govern():
    code = "import warnings; from hvdtrain.runtime import notices; notices.warn('slow'); warnings.warn('other')"
    printed = processes.succeed([sys.executable, "-c", code]).stderr
    assert printed.splitlines()[:2] == ["hvdtrain: warning: slow", "<string>:1: UserWarning: other"]
    assert (
        "slow" not in processes.succeed([sys.executable, "-W", "ignore:::hvdtrain", "-c", code]).stderr.split("\n")[0]
    )
    assert processes.run([sys.executable, "-W", "error", "-c", code]).stderr.endswith("UserWarning: slow\n")
