"""What sharding the optimizer saves and costs: hvdtrain run -np 2 python -m benchmarks.sharding

It measures each rank's memory, the time of a step, and how long training waits for a checkpoint.
"""

import argparse
import gc
import math
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from unittest import mock

import numpy as np
import psutil

import hvdtrain
from benchmarks import quartiles
from hvdtrain.tools.bench.models import SPECS, loss_from

world = hvdtrain.init(0, self_check=False, sync_batch_norm=False)

import keras  # noqa: E402
import tensorflow as tf  # noqa: E402

from hvdtrain.backend.variables import host_copy, variables_of  # noqa: E402
from hvdtrain.training import script_state  # noqa: E402

# The shapes of DistilGPT-2's 82 million weights.
_BLOCK = [(768, 12, 64)] * 3 + [(12, 64)] * 3 + [(12, 64, 768), (768, 3072), (3072,), (3072, 768)] + [(768,)] * 6
SHAPES = [(50257, 768), (1024, 768), *_BLOCK * 6, (768,), (768,)]
_WARM_UP = 3


def say(text: str) -> None:
    hvdtrain.on_chief(print, text, flush=True)


def largest(value: float) -> float:
    return float(max(world.comm.allgather(value)))


def weights() -> list[keras.Variable]:
    return [keras.Variable(keras.initializers.Constant(0.5), shape) for shape in SHAPES]


def memory_in_use() -> np.ndarray:
    """What TensorFlow's allocator has handed out, and what the process holds, which includes the allocator's spare."""
    gc.collect()
    allocated = tf.config.experimental.get_memory_info("CPU:0" if world.device == "/CPU:0" else "GPU:0")["current"]
    return np.array([allocated, psutil.Process().memory_info().rss])


def measure_memory() -> None:
    """Nothing is freed in between, so that one optimizer cannot reuse the memory of another."""
    variables, kept = weights(), []
    for kind in (keras.optimizers.AdamW, keras.optimizers.Lamb):
        held, allocated, grown = {}, {}, {}
        for shard in (True, False):
            before, optimizer = memory_in_use(), hvdtrain.DistributedOptimizer(kind(), shard=shard)
            optimizer.build(variables)
            kept.append(optimizer)
            held[shard] = largest(sum(4 * math.prod(variable.shape) for variable in optimizer.variables))
            allocated[shard], grown[shard] = map(largest, memory_in_use() - before)
        for what, found in {"variables": held, "allocated": allocated, "memory of the process": grown}.items():
            say(
                f"{kind.__name__}, {what}: {found[True] / 2**20:.0f} of {found[False] / 2**20:.0f} MiB on the fullest "
                f"rank, which is {found[True] / found[False] * world.size:.3f}/{world.size}"
            )


def timed(action: Callable[[], object]) -> float:
    world.comm.barrier()
    started = time.perf_counter()
    action()
    tf.test.experimental.sync_devices()
    return largest(time.perf_counter() - started)


def steps_of(name: str, *, shard: bool, jit_compile: bool) -> Iterator[None]:
    """Each item is one step of a `Loop`."""
    spec = SPECS[name]
    model, size = spec.build(keras), spec.per_rank * world.size
    optimizer = hvdtrain.DistributedOptimizer(spec.optimizer_from(keras.optimizers), shard=shard)
    state = {"model": model, "optimizer": optimizer}
    loop = hvdtrain.Loop(spec.examples(4 * size), state=state, batch_size=size, steps=10**6, verbose=0)

    @loop.step(jit_compile=jit_compile)
    def step(batch: hvdtrain.Batch) -> None:
        x, y = batch.data
        with tf.GradientTape() as tape:
            loss = loss_from(keras)(y, model(x, training=True))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    for batch in loop:
        step(batch)
        yield


def measure_steps(name: str, rounds: int, *, jit_compile: bool) -> None:
    runs = {shard: steps_of(name, shard=shard, jit_compile=jit_compile) for shard in (False, True)}
    times: dict[bool, list[float]] = {False: [], True: []}
    for number in range(_WARM_UP + rounds):
        for shard in (False, True)[:: -1 if number % 2 else 1]:
            times[shard].append(timed(runs[shard].__next__))
    for run in reversed(runs.values()):
        run.close()  # type: ignore[attr-defined]
    whole, sharded = (np.array(times[shard][_WARM_UP:]) for shard in (False, True))
    ratio = quartiles.describe(list(sharded / whole), ".3f")
    say(f"{name}: a step takes {1000 * np.median(whole):.0f} ms, and {ratio} times as long when sharded")


def measure_checkpoints(folder: str, rounds: int, *, shard: bool) -> None:
    """On a CPU the copy is made by the next update, so that is timed too. The writer waits meanwhile."""
    variables, optimizer = weights(), hvdtrain.DistributedOptimizer(keras.optimizers.AdamW(), shard=shard)
    state = {"variables": variables, "optimizer": optimizer}
    loop = hvdtrain.Loop(
        np.ones((world.size, 1)),
        state=state,
        batch_size=world.size,
        steps=10**6,
        run_dir=folder,
        checkpoint_every=3,
        keep_checkpoints=1,
        verbose=0,
    )
    step = loop.step(lambda _: optimizer.apply([0.5 * variable for variable in variables], variables))
    batches, writer = iter(loop), script_state.current().writer

    def one_round() -> tuple[float, float, float]:
        may_write, submit, batch = threading.Event(), writer.submit, []
        with mock.patch.object(writer, "submit", lambda task: submit(lambda: task() if may_write.wait() else None)):
            pause = timed(lambda: batch.append(next(batches)))
        after = timed(lambda: step(batch.pop()))
        may_write.set()
        writer.wait_for_all()
        step(next(batches))
        batch.append(next(batches))
        usual = timed(lambda: step(batch.pop()))
        return pause, after - usual, timed(lambda: list(map(host_copy, variables_of(state))))

    for _ in range(3):
        step(next(batches))
    pauses, extras, copies = np.transpose([one_round() for _ in range(rounds)])
    batches.close()  # type: ignore[attr-defined]
    pause, extra, copy = (1000 * np.median(seconds) for seconds in (pauses, extras, copies))
    ratio = quartiles.describe(list((pauses + extras) / copies), ".2f")
    say(
        f"checkpoint, {'sharded' if shard else 'whole'}: a pause of {pause:.0f} ms, and {extra:.0f} ms more in the "
        f"next step, which is {ratio} times the {copy:.0f} ms of one copy"
    )


def main() -> None:
    parts = ["memory", "steps", "checkpoints"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--models", nargs="+", choices=SPECS, default=["transformer"])
    parser.add_argument(
        "--rounds", type=int, default=20, help="the timed steps of each kind; a quarter as many checkpoints"
    )
    parser.add_argument("--xla", action="store_true", help="compile the whole step")
    asked = parser.parse_args()
    if asked.rounds < 8:
        parser.error("a spread needs eight rounds or more")
    if "memory" in asked.parts:
        measure_memory()
    for name in asked.models if "steps" in asked.parts else ():
        measure_steps(name, asked.rounds, jit_compile=asked.xla)
    for shard in (False, True) if "checkpoints" in asked.parts else ():
        with tempfile.TemporaryDirectory() as folder:
            measure_checkpoints(folder, asked.rounds // 4, shard=shard)


if __name__ == "__main__":
    main()
