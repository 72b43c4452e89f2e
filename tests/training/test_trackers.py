"""Callbacks of the chief's alone, and a Loop's tracker, with a real MLflow store and W&B's offline runs."""

import json

import keras
import pytest

import hvdtrain
import hvdtrain.compat as hvd
from tests.harness import runs, trackers
from tests.harness.models import assert_all_close, assert_close, compiled, mlp, regression
from tests.harness.ranks import on, slow


def train(fit, callbacks, epochs=3):
    model = compiled(mlp())
    history = fit(model, *regression(), batch_size=8, epochs=epochs, shuffle=False, verbose=0, callbacks=callbacks)
    return history.history["loss"]


def with_mlflow(world, folder, action):
    """Runs `action`, and returns each run in the store as the steps and values of each of its metrics."""
    with trackers.offline(folder):
        import mlflow

        client = hvdtrain.on_chief(lambda: bool(mlflow.MlflowClient())) and mlflow.MlflowClient()
        try:
            action(mlflow)
        finally:
            mlflow.flush_async_logging()
            mlflow.end_run()
        world.comm.barrier()
        return [
            {
                name: sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, name))
                for name in run.data.metrics
            }
            for run in client.search_runs(["0"])
        ]


@on(2)
@pytest.mark.parametrize("flavour", ["keras", slow("tensorflow")])
def test_mlflows_callback_makes_one_run_with_the_one_process_losses(ranks, tmp_path, flavour):
    reply = ranks.observe(
        with_mlflow, tmp_path, lambda mlflow: train(hvdtrain.fit, [getattr(mlflow, flavour).MlflowCallback()])
    )
    assert_all_close(reply.values, [{"loss": list(enumerate(train(keras.Model.fit, [])))}])
    assert reply.warnings == []


@on(2)
def test_runs_that_every_rank_starts_get_one_warning_with_the_fix(ranks, tmp_path):
    def action(mlflow):
        with mlflow.start_run():
            train(hvdtrain.fit, [mlflow.keras.MlflowCallback()])

    reply = ranks.observe(with_mlflow, tmp_path, action)
    assert sorted(map(list, reply.values[0])) == [[], ["loss"]]
    (warning,) = reply.warnings
    assert "call mlflow.start_run only if world.is_chief" in warning


@on(2)
def test_loop_sends_mlflow_each_step_once_across_a_pause(ranks, tmp_path):
    def action(mlflow):
        for stop_at in (5, None):
            runs.loop(None, tmp_path / "run", stop_at=stop_at, tracker=mlflow.log_metrics)

    (found,) = ranks.run(with_mlflow, tmp_path, action)[0]
    assert found["loss"] == list(enumerate(runs.losses(tmp_path / "run"), 1))
    assert len(found["loss"]) == 12
    assert found["seen"] == [(4, 4), (8, 8), (12, 12)]
    assert found["epoch"] == [(step + 1, step // 4) for step in range(12)]


def with_wandb(world, folder, action, everywhere=False):
    """Runs `action`, and returns the summary of this rank's run."""
    with trackers.offline(folder):
        import wandb
        import wandb.integration.keras

        try:
            run = wandb.init(project="test") if everywhere or world.is_chief else None
            assert run is None or run.offline
            action(wandb)
            return run and json.loads(json.dumps({key: run.summary[key] for key in run.summary.keys()}))  # noqa: SIM118
        finally:
            wandb.finish()
            wandb.teardown()


@on(2)
def test_wandbs_callback_and_a_loop_write_to_one_run(ranks, tmp_path):
    def action(wandb):
        train(hvdtrain.fit, [hvdtrain.chief_only(wandb.integration.keras.WandbMetricsLogger)])
        runs.loop(None, tmp_path / "run", tracker=wandb.log)
        if wandb.run:
            # W&B keeps a step open until the next one, or the end of the run.
            wandb.log({}, commit=True)

    reply = ranks.observe(with_wandb, tmp_path, action)
    summary = reply.values[0]
    assert_close([summary["epoch/epoch"], summary["epoch/loss"]], [2, train(keras.Model.fit, [])[-1]])
    assert (summary["_step"], summary["loss"]) == (12, runs.losses(tmp_path / "run")[-1])
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 1
    assert reply.warnings == []


@on(slow(2))
def test_wandbs_callback_logs_on_the_chief_alone_if_every_rank_has_a_run(ranks, tmp_path):
    def action(wandb):
        train(hvdtrain.fit, [wandb.integration.keras.WandbMetricsLogger()])

    reply = ranks.observe(with_wandb, tmp_path, action, everywhere=True)
    assert ["epoch/loss" in summary for summary in reply.values] == [True, False]
    (warning,) = reply.warnings
    assert "hvdtrain.chief_only(WandbMetricsLogger)" in warning


@on(2)
def test_failing_tracker_gets_one_warning_and_later_steps(ranks):
    def on_rank(world):
        received = []

        def tracker(values, step):
            if step in (2, 3):
                raise ConnectionError("no route")
            received.append(step)

        runs.loop(world, None, checkpoint_every=None, tracker=tracker)
        return received

    reply = ranks.observe(on_rank)
    assert reply.values == [[1, *range(4, 13)], []]
    (warning,) = reply.warnings
    assert "failed at step 2 (ConnectionError: no route)" in warning


class StopAfterFourBatches(keras.callbacks.Callback):
    batches = 0

    def on_train_batch_end(self, batch, logs=None):
        self.batches += 1
        self.model.stop_training = self.batches == 4


@on(2)
def test_marked_callback_runs_on_the_chief_and_its_decision_binds_all(ranks):
    def on_rank(world):
        stop = StopAfterFourBatches()
        return train(hvdtrain.fit, [hvdtrain.chief_only(stop)]), stop.batches

    expected = train(keras.Model.fit, [StopAfterFourBatches()])
    assert_close(ranks.run(on_rank), [(expected, 4), (expected, 0)])


@on(2)
def test_marked_callback_is_made_and_run_on_the_chief_under_keras_own_fit(ranks):
    def on_rank(world):
        hvd.init()
        calls = []

        def make():
            calls.append("made")
            return keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, _: calls.append(epoch))

        model = compiled(mlp(), hvd.DistributedOptimizer(keras.optimizers.SGD()))
        model.fit(*regression(), epochs=2, verbose=0, callbacks=[hvdtrain.chief_only(make)])
        return calls

    assert ranks.run(on_rank) == [["made", 0, 1], []]


@on(2)
def test_collective_in_a_marked_callback_is_refused_and_keras_own_predict_is_not(ranks):
    def on_rank(world):
        found = []

        class Sample(keras.callbacks.Callback):
            def on_train_end(self, logs=None):
                found.append(self.model.predict(regression()[0], verbose=0).shape)
                with pytest.raises(hvdtrain.InputError, match="needs every rank"):
                    hvdtrain.predict(self.model, regression()[0])

        train(hvdtrain.fit, [hvdtrain.chief_only(Sample)], epochs=1)
        return found

    assert ranks.run(on_rank) == [[(23, 1)], []]


@on(2)
def test_what_is_no_callback_or_tracker_is_refused(ranks):
    assert "give it one callback" in ranks.error(lambda world: hvdtrain.chief_only([StopAfterFourBatches()]))
    for tracker in ("mlflow", lambda values: None):
        error = ranks.error(runs.loop, None, checkpoint_every=None, tracker=tracker)
        assert "cannot be called as tracker(values, step=step)" in error
