"""One rank of hvdtrain: `loop` is the step of `hvdtrain mnist`, `fit` is `hvdtrain.fit`.

`limit` is `loop` on processes that are placed as ranks, but never start Horovod.
"""

import sys
import tempfile
from typing import Any

import hvdtrain
from benchmarks.stopwatch import PER_RANK, STEPS, WARM_UP, Stopwatch, digits
from hvdtrain.runtime import startup


def main(mode: str, run_dir: str) -> None:
    if mode == "limit":
        startup.start(0, alone=True)
    world = hvdtrain.init(0)

    import keras

    from hvdtrain.workloads.mnist import train

    model, stopwatch = train.compiled_model(1e-3), Stopwatch()
    batch_size = PER_RANK * world.size
    images, labels = digits(batch_size * STEPS)
    if mode == "fit":
        # Short epochs, because a callback at every batch would make the ranks confer at every batch.
        tick = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: stopwatch.tick(WARM_UP))
        length: dict[str, Any] = {"steps_per_epoch": WARM_UP, "epochs": STEPS // WARM_UP}
        pixels = images.astype("float32") / 255
        hvdtrain.fit(model, pixels, labels, batch_size=batch_size, callbacks=[tick], run_dir=run_dir, **length)
    else:
        state = {"model": model, "optimizer": model.optimizer}
        loop = hvdtrain.Loop((images, labels), state=state, batch_size=batch_size, epochs=1, run_dir=run_dir)
        step = loop.step(train.step_for(model))
        for batch in loop:
            step(batch)
            stopwatch.tick()
    stopwatch.report(model.get_weights())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], folder)
