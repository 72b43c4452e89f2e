"""Whole jobs: starting under each launcher."""

import json
import sys

import pytest

import hvdtrain
from tests.harness import processes
from tests.harness.processes import HVDTRAIN
from tests.harness.ranks import on

REPORT = """
    import json, os, sys
    import hvdtrain
    world = hvdtrain.init()
    import keras
    from tensorflow.python.util._pywrap_util_port import IsMklEnabled
    draw = float(keras.layers.Dense(1)(keras.ops.ones((1, 1)))[0, 0])
    everyone = world.comm.allgather([world.rank, world.local_rank, world.seed, draw])
    if world.is_chief:
        settings = [IsMklEnabled(), os.environ["OMPI_MCA_mpi_yield_when_idle"]]
        print("REPORT", json.dumps({"everyone": everyone, "settings": settings, "arguments": sys.argv[1:]}))
"""
LAUNCHERS = {
    "python": ([sys.executable], 1),
    "hvdtrain": ([*HVDTRAIN, "run", "-np", "2"], 2),
    "mpirun": (["mpirun", "-np", "2", "--oversubscribe", sys.executable], 2),
    "horovodrun": (["horovodrun", "-np", "2", sys.executable], 2),
}


def report(result):
    return json.loads(result.stdout.partition("REPORT")[2])


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_one_script_starts_quietly_with_one_seed_and_both_settings(tmp_path, launcher):
    command, size = LAUNCHERS[launcher]
    arguments = ["two words", "-np", "$HOME; 'quoted'"]
    result = processes.succeed([*command, processes.script(tmp_path, REPORT), *arguments])
    seed, draw = report(result)["everyone"][0][2:]
    everyone = [[rank, rank, seed, draw] for rank in range(size)]
    assert report(result) == {"everyone": everyone, "settings": [True, "1"], "arguments": arguments}
    # horovodrun imports TensorFlow itself, and marks the lines that come from ranks.
    assert "<stderr>" not in result.stderr if launcher == "horovodrun" else result.stderr == ""


def test_users_settings_win(tmp_path):
    command = [*HVDTRAIN, "run", "-np", "2", processes.script(tmp_path, REPORT)]
    result = processes.succeed(command, TF_ENABLE_ONEDNN_OPTS=0, OMPI_MCA_mpi_yield_when_idle=0)
    assert report(result)["settings"] == [False, "0"]


@on(2)
def test_second_init_returns_the_same_world_and_refuses_another_seed(ranks):
    assert ranks.run(lambda world: hvdtrain.init() is hvdtrain.init(seed=world.seed) is world) == [True, True]
    assert "already running with seed 7, not 8" in ranks.error(lambda world: hvdtrain.init(seed=8))
    assert ranks.error(lambda world: setattr(world, "rank", 5)).startswith("FrozenInstanceError")


def test_resumed_run_without_a_seed_takes_the_checkpoints(tmp_path):
    source = """
        import hvdtrain
        world = hvdtrain.init()
        import numpy as np
        loop = hvdtrain.Loop(np.zeros(4), state={}, steps=1, run_dir="run", verbose=0)
        loop.step(lambda batch: None)
        list(loop)
        print(world.seed)
    """
    first, second = (
        processes.succeed([sys.executable, processes.script(tmp_path, source)], cwd=tmp_path) for _ in "12"
    )
    assert int(first.stdout) == int(second.stdout)
