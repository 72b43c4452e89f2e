"""Models whose `train_step` is a given function, and that function as the step of a `Loop`."""

import keras
import tensorflow as tf

import hvdtrain
from tests.harness.models import compiled, mlp


def descend(optimizer, tape, loss, model):
    optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_weights), model.trainable_weights, strict=True))


def stepping(step, optimizer=None, between=(), **options):
    """A compiled model whose `train_step` is `step(model, x, y)`, with the layers `between` in its middle."""

    class Custom(keras.Model):
        def train_step(self, data):
            return step(self, *data)

    return compiled(mlp(1, *between, cls=Custom), optimizer, **options)


def in_a_loop(model, *data, batch_size=None, epochs=1, **options):
    """The logs of each step, which is given its rank's slice. The `options` are those of `Loop.step`."""
    state = {"model": model, "optimizer": model.optimizer} | {f"metric{at}": m for at, m in enumerate(model.metrics)}
    given = data if data[1:] else data[0]
    loop = hvdtrain.Loop(given, state=state, batch_size=batch_size, epochs=epochs, shuffle=False, verbose=0)
    step = loop.step(tf.autograph.experimental.do_not_convert(lambda batch: model.train_step(batch.data)), **options)
    return [{name: float(value) for name, value in step(batch).items()} for batch in loop]


def in_a_plain_loop(model, *data, batch_size, epochs=1):
    """What `in_a_loop` is to give."""
    starts = list(range(0, len(data[0]), batch_size)) * epochs
    batches = (tuple(tf.constant(part[start : start + batch_size]) for part in data) for start in starts)
    return [{name: float(value) for name, value in model.train_step(batch).items()} for batch in batches]
