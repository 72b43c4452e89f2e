"""One training script for every launcher. The chief prints what all ranks found, after `REPORT`."""

import json
import os
import socket
import sys

import hvdtrain


def train(fit, **options):
    from tests.harness.models import compiled, mlp, regression

    model = compiled(mlp())
    fit(model, *regression(), **{"batch_size": 11, "epochs": 2, "shuffle": False, "verbose": 0} | options)
    return [weight.tolist() for weight in model.get_weights()]


def report_in(output):
    return json.JSONDecoder().raw_decode(output.partition("REPORT ")[2])[0]


def assert_is_plain_keras(weights, **options):
    import keras
    import numpy as np

    from tests.harness.models import assert_close

    assert_close(*(list(map(np.array, found)) for found in (weights, train(keras.Model.fit, **options))))


def main():
    world = hvdtrain.init()
    import keras
    from tensorflow.python.util._pywrap_util_port import IsMklEnabled

    own = {
        "place": [world.rank, world.local_rank, socket.gethostname()],
        "start": [world.seed, float(keras.layers.Dense(1)(keras.ops.ones((1, 1)))[0, 0])],
        "settings": [IsMklEnabled(), os.environ["OMPI_MCA_mpi_yield_when_idle"]],  # noqa: SIM112
        "arguments": sys.argv[1:],
        "note": os.environ.get("NOTE"),
        "weights": train(hvdtrain.fit),
    }
    everyone = world.comm.allgather(own)
    if world.is_chief:
        print("REPORT", json.dumps({key: [rank[key] for rank in everyone] for key in own}))


if __name__ == "__main__":
    main()
