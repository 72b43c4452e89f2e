"""What Keras's own callbacks remember between epochs, and would forget when a run is resumed."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import keras

from hvdtrain.backend import private
from hvdtrain.storage.checkpoint import Checkpoint
from hvdtrain.storage.records import Json, to_json

_LOG_BYTES = "bytes"
_KINDS = tuple(dict.fromkeys([*(entry.owner for entry in private.CALLBACK_STATE), keras.callbacks.CSVLogger]))


def _stateful(
    callbacks: Sequence[keras.callbacks.Callback],
) -> Iterator[tuple[str, keras.callbacks.Callback, tuple[str, ...]]]:
    """Each callback that has state, with its key in a checkpoint and the names of the attributes to store."""
    for kind in _KINDS:
        attributes = tuple(entry.name for entry in private.CALLBACK_STATE if entry.owner is kind)
        for index, callback in enumerate(c for c in callbacks if isinstance(c, kind)):
            yield f"{kind.__name__}-{index}", callback, attributes


def capture(callbacks: Sequence[keras.callbacks.Callback]) -> Checkpoint:
    states, arrays = {}, {}
    for key, callback, attributes in _stateful(callbacks):
        states[key] = to_json({name: getattr(callback, name) for name in attributes})
        if isinstance(callback, keras.callbacks.CSVLogger) and Path(callback.filename).is_file():
            states[key][_LOG_BYTES] = Path(callback.filename).stat().st_size
        if (weights := getattr(callback, "best_weights", None)) is not None:
            arrays[f"callbacks/{key}"] = weights
    return Checkpoint({"callbacks": states}, arrays)


def best_values(callbacks: Sequence[keras.callbacks.Callback]) -> list[float | None]:
    """The best value that each `ModelCheckpoint` with `save_best_only` has seen."""
    return [c.best for c in callbacks if isinstance(c, keras.callbacks.ModelCheckpoint) and c.save_best_only]


def continue_csv_logs(callbacks: Sequence[keras.callbacks.Callback], saved: Checkpoint, *, rewind: bool) -> None:
    """Call before `on_train_begin`, which would empty each CSV log. `rewind` cuts it back to the checkpoint."""
    for key, callback, _ in _stateful(callbacks):
        if isinstance(callback, keras.callbacks.CSVLogger):
            callback.append = True
            path, length = Path(callback.filename), _saved_state(saved, key).get(_LOG_BYTES)
            if rewind and length is not None and path.is_file() and path.stat().st_size > length:
                os.truncate(path, length)


def restore(callbacks: Sequence[keras.callbacks.Callback], saved: Checkpoint) -> None:
    """Call after `on_train_begin`, which resets the callbacks."""
    for key, callback, attributes in _stateful(callbacks):
        vars(callback).update({name: value for name, value in _saved_state(saved, key).items() if name in attributes})
        if f"callbacks/{key}" in saved.arrays:
            callback.best_weights = saved.loaded(f"callbacks/{key}")


def _saved_state(saved: Checkpoint, key: str) -> Json:
    return dict(saved.meta.get("callbacks", {}).get(key, {}))
