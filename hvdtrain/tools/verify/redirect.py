"""Sending what a script would save to a folder of ours, so that it neither resumes a run nor overwrites one."""

import contextlib
import functools
import hashlib
import inspect
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.parallel.patching import replaced

_WRITERS = (
    (keras.callbacks.BackupAndRestore, "__init__", "backup_dir"),
    (keras.callbacks.CSVLogger, "__init__", "filename"),
    (keras.callbacks.ModelCheckpoint, "__init__", "filepath"),
    (keras.callbacks.OrbaxCheckpoint, "__init__", "directory"),
    (keras.callbacks.TensorBoard, "__init__", "log_dir"),
    (keras.Model, "save", "filepath"),
    (keras.Model, "save_weights", "filepath"),
    (keras.models, "save_model", "filepath"),
    (keras.saving, "save_model", "filepath"),
    (keras.saving, "save_weights", "filepath"),
    (tf.train.Checkpoint, "save", "file_prefix"),
    (tf.train.Checkpoint, "write", "file_prefix"),
    (tf.train.CheckpointManager, "__init__", "directory"),
    (tf.summary, "create_file_writer", "logdir"),
)
_READERS = (
    (keras.Model, "load_weights", "filepath"),
    (keras.models, "load_model", "filepath"),
    (keras.saving, "load_model", "filepath"),
    (keras.saving, "load_weights", "filepath"),
)


@contextlib.contextmanager
def saved_files(folder: Path) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for places, choose in ((_WRITERS, _for_writing), (_READERS, _for_reading)):
            for owner, name, argument in places:
                stack.enter_context(_changed(owner, name, argument, functools.partial(choose, folder)))
        yield


def run_folders(folder: Path) -> contextlib.AbstractContextManager[None]:
    """For `fit` and `Loop`. Call it after `init`."""
    from hvdtrain.training.output import Output

    return _changed(Output, "__init__", "run_dir", functools.partial(_for_writing, folder))


def _changed(
    owner: Any, name: str, argument: str, change: Callable[[str], str]
) -> contextlib.AbstractContextManager[None]:
    plain = getattr(owner, name)
    signature = inspect.signature(plain)

    @functools.wraps(plain)
    def function(*args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(*args, **kwargs)
        bound.apply_defaults()
        if isinstance(path := bound.arguments[argument], str | os.PathLike):
            bound.arguments[argument] = change(os.fspath(path))
        return plain(*bound.args, **bound.kwargs)

    return replaced(owner, name, function)


def _substitute(folder: Path, path: str) -> Path:
    whole = Path(path).absolute()
    if whole.is_relative_to(folder):
        return whole
    # The name stays, since Keras reads the format from it.
    return folder / "written" / hashlib.sha256(os.fsencode(whole.parent)).hexdigest()[:16] / whole.name


def _for_writing(folder: Path, path: str) -> str:
    substitute = _substitute(folder, path)
    substitute.parent.mkdir(parents=True, exist_ok=True)
    return str(substitute)


def _for_reading(folder: Path, path: str) -> str:
    substitute = _substitute(folder, path)
    return str(substitute) if substitute.exists() else path
