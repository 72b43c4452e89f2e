"""`hvdtrain.run` in a real Jupyter kernel."""

import json
import re
import sys
import textwrap
import time

import keras
import numpy as np
import psutil
import pytest
from jupyter_client import KernelManager
from jupyter_client.kernelspec import KernelSpecManager

from tests.harness import processes
from tests.harness.models import assert_all_close, regression

_TIMEOUT = 120


class Notebook:
    def __init__(self, folder):
        self.folder = folder
        (folder / "kernel").mkdir()
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        (folder / "kernel/kernel.json").write_text(json.dumps({"argv": command, "display_name": "", "language": ""}))
        self.manager = KernelManager(
            kernel_name="kernel",
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[str(folder)]),
            connection_file=str(folder / "connection.json"),
        )
        self.manager.start_kernel(cwd=folder, env=processes.user_environment(IPYTHONDIR=folder / "ipython"))
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(_TIMEOUT)

    def cell(self, source, on_output=lambda shown: None):
        """The kernel's reply, and the cell's standard output. `on_output` gets all that has been shown so far."""
        shown = []

        def show(message):
            if message["msg_type"] == "stream" and message["content"]["name"] == "stdout":
                shown.append(message["content"]["text"])
                on_output("".join(shown))

        reply = self.client.execute_interactive(textwrap.dedent(source), timeout=_TIMEOUT, output_hook=show)
        return reply["content"], "".join(shown)

    def succeed(self, source, **options):
        reply, shown = self.cell(source, **options)
        assert reply["status"] == "ok", "\n".join(reply["traceback"])
        return shown

    def children(self):
        return psutil.Process(self.manager.provisioner.pid).children(recursive=True)


@pytest.fixture(scope="module")
def notebook(tmp_path_factory):
    opened = Notebook(tmp_path_factory.mktemp("notebook"))
    try:
        opened.succeed("import os, sys, time, hvdtrain")
        yield opened
    finally:
        opened.client.stop_channels()
        opened.manager.shutdown_kernel(now=True)


def test_code_of_several_cells_trains_with_live_progress_and_gives_the_one_process_result(notebook):
    x, y = regression()
    np.savez(notebook.folder / "data.npz", x=x, y=y)
    notebook.succeed("""
        import keras, numpy as np, tensorflow as tf
        x, y = np.load("data.npz").values()

        @keras.saving.register_keras_serializable("cells")
        class Half(keras.layers.Layer):
            def call(self, inputs):
                return inputs / 2
    """)
    notebook.succeed("""
        def train(rate):
            world = hvdtrain.init(seed=0)
            model = keras.Sequential([keras.Input((5,)), Half(), keras.layers.Dense(1, kernel_initializer="ones")])
            optimizer = keras.optimizers.SGD(rate)
            state = {"model": model, "optimizer": optimizer}
            loop = hvdtrain.Loop((x, y), state=state, batch_size=8, epochs=2, shuffle=False)

            @loop.step
            def step(batch):
                with tf.GradientTape() as tape:
                    loss = batch.mean((model(batch.data[0]) - batch.data[1]) ** 2)
                optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
                # Only AutoGraph can trace this, and it needs the source of the cell.
                if loss > 1e9:
                    loss = 0.0
                return {"loss": loss}

            for batch in loop:
                step(batch)
                while batch.step == 2 and not os.path.exists("seen"):
                    time.sleep(0.05)
            return world.rank, model
    """)

    def let_go_on(shown):
        if re.search(r"\r1/6 \|.*\| loss \d", shown):
            (notebook.folder / "seen").touch()

    notebook.succeed("results = hvdtrain.run(train, np=2, args=(0.1,))", on_output=let_go_on)
    shown = notebook.succeed("""
        import json
        assert [(rank, type(model.layers[0])) for rank, model in results] == [(0, Half), (1, Half)]
        print(json.dumps([[w.tolist() for w in model.get_weights()] for _, model in results]))
    """)
    model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.fit(x / 2, y, batch_size=8, epochs=2, shuffle=False, verbose=0)
    assert_all_close([list(map(np.array, weights)) for weights in json.loads(shown)], model.get_weights())


def test_exception_of_one_rank_is_the_error_of_the_cell(notebook):
    reply, _ = notebook.cell("""
        class BadShard(Exception):
            pass

        def read():
            world = hvdtrain.init()
            if world.rank == 1:
                raise BadShard("shard 1 is empty")
            world.comm.barrier()

        hvdtrain.run(read, np=2)
    """)
    assert (reply["ename"], reply["evalue"]) == ("BadShard", "shard 1 is empty")
    assert re.search(r'rank 1 of 2 on .*in read\n +raise BadShard\("shard 1', "\n".join(reply["traceback"]), re.DOTALL)
    assert notebook.children() == []


def test_interrupt_ends_every_rank_and_the_kernel_goes_on(notebook):
    members, times = [], []

    def interrupt(shown):
        if shown.count("waiting") == 2 and not members:
            members.extend(notebook.children())
            times.append(time.monotonic())
            notebook.manager.interrupt_kernel()

    reply, _ = notebook.cell("hvdtrain.run(lambda: (print('waiting'), time.sleep(1000)), np=2)", interrupt)
    assert reply["ename"] == "KeyboardInterrupt"
    assert time.monotonic() - times[0] < 6
    assert len(members) >= 4
    assert not any(member.is_running() for member in members)
    assert notebook.succeed("print(hvdtrain.run(lambda: 'keras' in sys.modules, np=2))") == "[False, False]\n"
