"""Keras's own methods in a script that calls `init`, and callbacks that ask for a new trace."""

import keras
import pytest
import tensorflow as tf

import hvdtrain
from tests.harness.models import assert_all_close, assert_close, compiled, mlp, regression
from tests.harness.ranks import on, slow

IN_ORDER = {"batch_size": 8, "shuffle": False, "verbose": 0}


def joined(**choices):
    # The ranks are shared, and another test may have made them Horovod's.
    return hvdtrain.init(**{"self_check": False} | choices)


def trained(model=None, x_and_y=None):
    model = model or compiled(mlp())
    model.fit(*x_and_y or regression(), **IN_ORDER)
    return model


def tape_step(model):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(model(regression()[0]) ** 2)
    keras.optimizers.SGD().apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
    return model.get_weights()


@on(2)
def test_plain_fit_is_ours_each_time_and_the_chief_may_predict_alone(ranks):
    def train(world=None):
        world and joined()
        model = trained()
        model.fit(*regression(), **IN_ORDER | {"verbose": 2})
        if world and not world.is_chief:
            return model.get_weights(), None
        return model.get_weights(), (model.predict(regression()[0], verbose=0), model.evaluate(*regression()))

    reply, expected = ranks.observe(train), train()
    assert_all_close([weights for weights, _ in reply.values], expected[0])
    assert_close(reply.values[0][1], expected[1])
    # Keras's own `fit` would print on each rank.
    assert (reply.printed[0].startswith("3/3 - "), reply.printed[1]) == (True, "")


@on(2)
def test_ranks_train_by_themselves_only_in_apart_and_in_on_chief(ranks):
    def train(world):
        joined()
        model = trained()
        with hvdtrain.apart():
            own = trained(model, regression(seed=world.rank)).get_weights(), tape_step(mlp())
            with pytest.raises(hvdtrain.InputError, match="inside apart"):
                hvdtrain.fit(model, *regression())
        with pytest.raises(hvdtrain.InputError, match=r"test_takeover.py:\d+: .*hvdtrain.Loop"):
            tape_step(mlp())
        return own, hvdtrain.on_chief(lambda: trained().get_weights())

    for rank, (own, chiefs) in enumerate(ranks.run(train)):
        assert_close(own, (trained(trained(), regression(seed=rank)).get_weights(), tape_step(mlp())))
        assert_close(chiefs, trained().get_weights())


@on(2)
def test_model_with_a_distributed_optimizer_keeps_keras_fit_on_its_own_shard(ranks):
    def train(world):
        joined()
        model = compiled(mlp(), hvdtrain.DistributedOptimizer(keras.optimizers.SGD(0.1, momentum=0.9)))
        model.fit(*(part[world.rank :: 2] for part in regression(24)), **IN_ORDER | {"batch_size": 4})
        return model.get_weights()

    assert_all_close(ranks.run(train), trained(x_and_y=regression(24)).get_weights())


class Stages(keras.callbacks.Callback):
    """Compiles at the start. Freezes a layer in the second epoch, and in the third thaws it and compiles again."""

    def on_train_begin(self, logs=None):
        self.model.compile(keras.optimizers.SGD(0.05), "mse")
        self.model.make_train_function(force=True)

    def on_epoch_begin(self, epoch, logs=None):
        if epoch in (1, 2):
            self.model.layers[1].trainable = epoch == 2
            if epoch == 2:
                self.model.compile(keras.optimizers.Adam(0.01), "mae")
            self.model.make_train_function(force=True)


def in_stages(world=None, wrap=lambda callback: callback, fails_at=None, **options):
    model = compiled(mlp())

    def fail(batch, logs):
        if isinstance(model.optimizer, keras.optimizers.Adam) and int(model.optimizer.iterations) == fails_at:
            raise InterruptedError

    fit = hvdtrain.fit if world and joined() else keras.Model.fit
    callbacks = [wrap(Stages()), keras.callbacks.LambdaCallback(on_train_batch_begin=fail)]
    history = fit(model, *regression(), epochs=4, callbacks=callbacks, **IN_ORDER, **options)
    return model.get_weights(), history.history


@on(2)
@pytest.mark.parametrize("wrap", [slow(lambda callback: callback), hvdtrain.chief_only], ids=["all", "chief"])
def test_callback_that_freezes_and_compiles_again_acts_as_in_keras(ranks, wrap):
    assert_all_close(ranks.run(in_stages, wrap), in_stages())


@on(2)
@pytest.mark.parametrize("fails_at", [slow(0), 1, slow(4)])
def test_run_resumes_with_what_such_a_callback_had_changed(ranks, tmp_path, fails_at):
    options = {"run_dir": tmp_path, "checkpoint_every": 1}
    assert ranks.error(in_stages, fails_at=fails_at, **options).startswith("InterruptedError")
    assert_all_close(ranks.run(in_stages, **options), in_stages())
