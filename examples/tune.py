"""Tuning with Optuna, each trial on several ranks: python examples/tune.py -np 2

Optuna runs in this process, which is not a rank. It needs `pip install optuna`.
"""

import argparse

import keras
import numpy as np
import optuna

import hvdtrain


class Pruning(keras.callbacks.Callback):
    """Reports each epoch's validation loss to the study, and stops a trial that is falling behind."""

    def __init__(self, trial: optuna.Trial) -> None:
        super().__init__()
        self.trial, self.has_pruned = trial, False

    def on_epoch_end(self, epoch: int, logs: dict[str, float]) -> None:
        self.trial.report(logs["val_loss"], epoch)
        if self.trial.should_prune():
            self.model.stop_training = self.has_pruned = True


def train(trial: optuna.Trial, width: int, learning_rate: float) -> float | None:
    """Runs on every rank. The chief returns None if the trial was pruned."""
    hvdtrain.init(seed=0)
    x = np.random.normal(size=(4096, 20))
    y = (x[:, 0] * x[:, 1] > 0).astype("int32")
    model = keras.Sequential([keras.layers.Dense(width, "relu"), keras.layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.Adam(learning_rate), "binary_crossentropy")
    pruning = Pruning(trial)
    callbacks = [hvdtrain.chief_only(pruning)]
    history = hvdtrain.fit(model, x, y, batch_size=256, epochs=10, validation_split=0.2, callbacks=callbacks, verbose=0)
    return None if pruning.has_pruned else history.history["val_loss"][-1]


def objective(trial: optuna.Trial, ranks: int) -> float:
    # The values are drawn here, so that all ranks get the same ones.
    width = trial.suggest_int("width", 8, 128, log=True)
    learning_rate = trial.suggest_float("learning_rate", 1e-5, 1e-1, log=True)
    loss = hvdtrain.run(train, np=ranks, args=(trial, width, learning_rate))[0]
    if loss is None:
        raise optuna.TrialPruned
    return loss


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("-np", type=int, default=2, help="the ranks of each trial")
parser.add_argument("--trials", type=int, default=10)
# The chief reports to the study from another process, so the study cannot be one in memory.
parser.add_argument(
    "--storage", default="sqlite:///tune.db", help="the database of the study, which a later run continues"
)
options = parser.parse_args()

pruner = optuna.pruners.MedianPruner(n_startup_trials=1, n_warmup_steps=2)
study = optuna.create_study(study_name="tune", storage=options.storage, pruner=pruner, load_if_exists=True)
study.optimize(lambda trial: objective(trial, options.np), n_trials=options.trials)
print(f"The best validation loss is {study.best_value:.4f}, with {study.best_params}")
