"""Running Keras callbacks on several ranks: files are written once, and decisions are shared."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras.src.utils import is_default
from keras.src.utils.python_utils import pythonify_logs

from hvdtrain.parallel.optimizer import optimizers_of, parts_of
from hvdtrain.runtime import control, world

_WRITERS = (
    keras.callbacks.BackupAndRestore,
    keras.callbacks.CSVLogger,
    keras.callbacks.ModelCheckpoint,
    keras.callbacks.ProgbarLogger,
    keras.callbacks.RemoteMonitor,
    keras.callbacks.TensorBoard,
)


def _watches_batches(callback: Any, mode: str) -> bool:
    if isinstance(callback, keras.callbacks.ModelCheckpoint) and callback.save_freq == "epoch":
        return False
    hooks = [f"on_{mode}_batch_{edge}" for edge in ("begin", "end")]
    hooks += ["on_batch_begin", "on_batch_end"] if mode == "train" else []
    return not all(is_default(getattr(callback, hook)) for hook in hooks)


class Callbacks:
    """The callbacks of one call. Ranks may hold different ones. Every rank must call each method."""

    def __init__(self, given: Any, model: Any, **params: Any) -> None:
        given = getattr(given, "callbacks", given)
        everything = [callback for callback in keras.tree.flatten(given) if callback is not None]
        self.members = [c for c in everything if world.current().is_chief or not isinstance(c, _WRITERS)]
        self._model, self.params = model, params
        for callback in self.members:
            callback.set_model(model)
            callback.set_params(params)
        self._watchers = {
            mode: [callback for callback in self.members if _watches_batches(callback, mode)]
            for mode in ("train", "test", "predict")
        }
        own = {mode for mode, watchers in self._watchers.items() if not all(isinstance(c, _WRITERS) for c in watchers)}
        # Only where a callback could act on a single batch do the ranks confer after each.
        self._steered = set().union(*control.collect("the setting up of callbacks", own))

    def call(self, hook: str, *args: Any) -> None:
        with _quiet_unless_chief():
            for callback in self.members:
                getattr(callback, hook)(*args)

    def before_batch(self, mode: str, index: int) -> None:
        self._call_watchers(mode, "begin", index, {})
        if mode == "train" and mode in self._steered:
            self.confer()

    def after_batch(self, mode: str, index: int, logs: dict[str, Any]) -> None:
        if self._watchers[mode]:
            self._call_watchers(mode, "end", index, logs if mode == "predict" else pythonify_logs(logs))
        if mode in self._steered:
            self.confer()

    def _call_watchers(self, mode: str, edge: str, index: int, logs: dict[str, Any]) -> None:
        for callback in self._watchers[mode]:
            with _quiet_unless_chief():
                getattr(callback, f"on_{mode}_batch_{edge}")(index, logs)

    def confer(self, logs: Any = None) -> Any:
        """Stop if any rank would, take the chief's learning rates, and return the chief's `logs`."""
        place, model = world.current(), self._model
        if place.size == 1:
            return logs
        flags = [
            name for name in ("stop_training", "stop_evaluating", "stop_predicting") if getattr(model, name, False)
        ]
        rates = learning_rates(model)
        own = (flags, [rate.numpy() for rate in rates], logs) if place.is_chief else (flags, [], None)
        everyone = control.collect("the callbacks", own)
        for name in {name for raised, _, _ in everyone for name in raised}:
            setattr(model, name, True)
        for rate, value in zip(rates, everyone[0][1], strict=True):
            if not np.array_equal(rate.numpy(), value):
                rate.assign(value)
        return everyone[0][2]


def learning_rates(model: Any) -> list[Any]:
    rates = [part._learning_rate for optimizer in optimizers_of(model) for part in parts_of(optimizer)]
    return [rate for rate in rates if isinstance(rate, keras.Variable)]


@contextlib.contextmanager
def _quiet_unless_chief() -> Iterator[None]:
    silence = not world.current().is_chief and keras.config.is_interactive_logging_enabled()
    if silence:
        keras.config.disable_interactive_logging()
    try:
        yield
    finally:
        if silence:
            keras.config.enable_interactive_logging()
