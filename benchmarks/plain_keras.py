"""Keras 3's own `fit`, in processes that know nothing of each other."""

import keras
import tensorflow as tf

from benchmarks.turns import Heat, Turns, pin_tensorflow


def train(heat: Heat, turns: Turns) -> None:
    model = heat.subject.compiled(keras)
    pause = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: turns.end_turn())
    model.fit(*heat.examples(), batch_size=heat.per_rank, epochs=heat.turns, verbose=0, callbacks=[pause])
    turns.end_heat(weight.numpy() for weight in model.trainable_weights)
    keras.backend.clear_session()


def main() -> None:
    pin_tensorflow(tf)
    turns = Turns()
    for heat in turns.heats():
        train(heat, turns)


if __name__ == "__main__":
    main()
