"""What Keras's own callbacks remember between epochs, and would forget when a run is resumed."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras

from hvdtrain.training.checkpoint import Checkpoint
from hvdtrain.training.records import plain

_MEMORY = {
    keras.callbacks.EarlyStopping: ("best", "best_epoch", "stopped_epoch", "wait"),
    keras.callbacks.ReduceLROnPlateau: ("best", "cooldown_counter", "wait"),
    keras.callbacks.ModelCheckpoint: ("best",),
}


def _stateful(callbacks: Sequence[Any]) -> Iterator[tuple[str, Any, tuple[str, ...]]]:
    for kind, attributes in _MEMORY.items():
        for index, callback in enumerate(c for c in callbacks if isinstance(c, kind)):
            yield f"{kind.__name__}-{index}", callback, attributes


def capture(callbacks: Sequence[Any]) -> Checkpoint:
    memories, arrays = {}, {}
    for key, callback, attributes in _stateful(callbacks):
        memories[key] = plain({name: getattr(callback, name) for name in attributes})
        if (weights := getattr(callback, "best_weights", None)) is not None:
            arrays[f"callbacks/{key}"] = weights
    return Checkpoint({"callbacks": memories}, arrays)


def keep_logs(callbacks: Sequence[Any]) -> None:
    """Call before `on_train_begin`, which would empty them."""
    for callback in callbacks:
        if isinstance(callback, keras.callbacks.CSVLogger):
            callback.append = True


def restore(callbacks: Sequence[Any], saved: Checkpoint) -> None:
    """Call after `on_train_begin`, which resets them."""
    for key, callback, _ in _stateful(callbacks):
        for name, value in saved.meta.get("callbacks", {}).get(key, {}).items():
            setattr(callback, name, value)
        if f"callbacks/{key}" in saved.arrays:
            callback.best_weights = saved.arrays[f"callbacks/{key}"]
