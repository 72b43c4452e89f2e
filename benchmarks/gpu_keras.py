"""The GPU benchmark's contenders on Keras, each compiled by XLA. The argument is `fit`, `loop` or `plain`."""

import sys
from typing import Any

import keras
import tensorflow as tf

import hvdtrain
from benchmarks.gpu_cases import GpuCase
from benchmarks.trials import TrialTimer
from hvdtrain.tools.bench.models import loss_from


def _end_trial(timer: TrialTimer) -> None:
    tf.test.experimental.sync_devices()
    timer.end_trial()


def _endless(case: GpuCase) -> tf.data.Dataset:
    """A repeating data set. Given arrays, Keras would restart its pipeline in every trial, which skews the result."""
    with tf.device("/CPU:0"):
        arrays = tuple(map(tf.constant, case.examples()))
        count = len(arrays[0])
        rows = tf.data.Dataset.range(count).shuffle(count).repeat().batch(case.per_rank, drop_remainder=True)
        batches = rows.map(lambda chosen: tuple(tf.gather(array, chosen) for array in arrays), tf.data.AUTOTUNE)
        return batches.prefetch(tf.data.AUTOTUNE)


def _fit(model: keras.Model, case: GpuCase, timer: TrialTimer, *, plain: bool) -> None:
    model.compile(case.spec.optimizer_from(keras.optimizers), loss_from(keras), jit_compile=True)
    if not model.jit_compile:
        raise SystemExit(f"Keras will not compile {case.model} with XLA")
    pause = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: _end_trial(timer))
    options: dict[str, Any] = {"epochs": case.trials, "verbose": 0, "callbacks": [pause]}
    if plain:
        model.fit(_endless(case), steps_per_epoch=case.steps, shuffle=False, **options)
    else:
        hvdtrain.fit(model, *case.examples(), batch_size=case.per_rank, **options)


def _loop(model: keras.Model, case: GpuCase, timer: TrialTimer) -> None:
    optimizer, losses = case.spec.optimizer_from(keras.optimizers), loss_from(keras, reduction=None)
    state = {"model": model, "optimizer": optimizer}
    loop = hvdtrain.Loop(case.examples(), state=state, batch_size=case.per_rank, epochs=case.trials, verbose=0)

    def train(batch: hvdtrain.Batch) -> dict[str, tf.Tensor]:
        inputs, labels = batch.data
        with tf.GradientTape() as tape:
            loss = batch.mean(losses(labels, model(inputs, training=True)))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return {"loss": loss}

    step = loop.step(train, jit_compile=True)
    for batch in loop:
        step(batch)
        if batch.ends_epoch:
            _end_trial(timer)


def main() -> None:
    way = sys.argv[1]
    if way != "plain":
        hvdtrain.init(0, self_check=False, sync_batch_norm=False)
    timer = TrialTimer()

    from hvdtrain.storage import checkpoint_timer

    # The checkpoint timer gets a clock that stops between trials, so that timed checks come as often as usual.
    vars(checkpoint_timer)["time"] = timer
    for case in timer.cases():
        assert isinstance(case, GpuCase)
        keras.config.set_dtype_policy("mixed_bfloat16" if case.bfloat16 else "float32")
        model = case.spec.build(keras)
        if way == "loop":
            _loop(model, case, timer)
        else:
            _fit(model, case, timer, plain=way == "plain")
        timer.end_case(weight.numpy() for weight in model.trainable_weights)


if __name__ == "__main__":
    main()
