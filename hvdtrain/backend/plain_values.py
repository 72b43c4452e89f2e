"""Reducing a layer's setting to a value that can be sent to another rank or stored, and compared there."""

import functools
import hashlib
import numbers
import re
from collections.abc import Collection, Mapping, Set
from typing import Any

import numpy as np
import tensorflow as tf

from hvdtrain.backend import code_inputs
from hvdtrain.backend.attachments import Attachment

# A setting whose name has one of these words may differ by rank, and the model still computes the same.
_HARMLESS = {
    *("name", "names", "seed", "seeds", "rng", "initializer", "init", "rank", "chief", "device"),
    *("verbose", "debug", "log", "dir", "folder", "path", "filepath", "file", "filename"),
}
# The parts of a nested model's configuration. Its layers are compared one by one.
_OF_NESTED_MODELS = {"layers", "input_layers", "output_layers", "inbound_nodes", "build_config", "shared_object_id"}
_DEPTH = 8
_ROUNDING = 1e-6
# Above this many numbers, an array is compared by a digest, and so bit for bit.
_LARGEST_KEPT = 2**20

_TABLE_DIGEST = Attachment[np.ndarray]("digest")


def has_word(name: object, words: Collection[str]) -> bool:
    return any(word in words for word in str(name).lower().split("_"))


def of_named(values: Mapping[Any, object], layer_names: Collection[str], depth: int = _DEPTH) -> dict[str, object]:
    """`plain` of each setting that matters to the result."""
    return {
        str(name): plain(value, layer_names, depth)
        for name, value in values.items()
        if not has_word(name, _HARMLESS) and name not in _OF_NESTED_MODELS
    }


def plain(value: Any, layer_names: Collection[str] = (), depth: int = _DEPTH) -> object:
    """Strings, numbers and arrays, in tuples and dictionaries. None stands for what cannot be compared."""
    if value is None or isinstance(value, bool | np.bool_):
        return str(value)
    if isinstance(value, str):
        # Keras numbers the layers that a process makes, and a function's text has its address.
        if value in layer_names or re.search(r" at 0x[0-9a-f]+", value):
            return None
        return _numbered(frozenset(layer_names)).sub(r"\1", value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, np.ndarray) or (isinstance(value, tf.Tensor) and not tf.is_symbolic_tensor(value)):
        return (
            _of_array(np.asarray(value)) if isinstance(value, np.ndarray) or value.dtype.is_numpy_compatible else None
        )
    if is_table(value):
        return table_digest(value)
    if depth == 0:
        return None
    if isinstance(value, Mapping):
        return None if _is_left_out(value) else _of_mapping(value, layer_names, depth - 1)
    if isinstance(value, list | tuple | Set):
        parts = sorted(value, key=repr) if isinstance(value, Set) else value
        return tuple(plain(part, layer_names, depth - 1) for part in parts)
    if code_inputs.is_users(value):
        return of_named(code_inputs.of_function(value), layer_names, min(depth - 1, 2))
    return None


def _is_left_out(config: Mapping[Any, Any]) -> bool:
    """Whether it is Keras's serialised form of an initializer, or of a lambda, which holds the name of a file."""
    kind = config.get("class_name")
    return isinstance(kind, str) and (kind == "__lambda__" or "initializers" in str(config.get("module")))


def _of_mapping(values: Mapping[Any, object], layer_names: Collection[str], depth: int) -> dict[str, object]:
    # A key may be the name of a layer on some ranks only, or be made from one.
    names = _numbered(frozenset(layer_names))
    keys = (key for key in values if isinstance(key, int) or (isinstance(key, str) and not names.fullmatch(key)))
    simple = {names.sub(r"\1", str(key)): values[key] for key in keys}
    return of_named(simple, layer_names, depth)


@functools.lru_cache(maxsize=8)
def _numbered(layer_names: frozenset[str]) -> re.Pattern[str]:
    """Matches each of the names with any number or none, as a whole word. Its group is the name without a number."""
    stems = {re.sub(r"_\d+$", "", name) for name in layer_names} | {"input_layer", "keras_tensor"}
    choice = "|".join(map(re.escape, sorted(stems, key=len, reverse=True)))
    return re.compile(rf"(?<![a-zA-Z0-9])({choice})(?:_\d+)?(?![a-zA-Z0-9])")


def _of_array(array: np.ndarray) -> object:
    if array.dtype.kind in "OSU":
        return tuple(repr(item) if isinstance(item, bytes | str) else None for item in array.ravel().tolist())
    if array.dtype.kind == "V" and array.dtype.names is None:
        array = array.astype(np.float32)
    return array if array.size <= _LARGEST_KEPT else _digest(np.ascontiguousarray(array).tobytes())


def is_table(value: object) -> bool:
    return isinstance(value, tf.lookup.StaticHashTable)


def table_digest(table: tf.lookup.StaticHashTable) -> np.ndarray:
    """The same for tables with the same entries. Such a table never changes, so it is read once."""

    def read() -> np.ndarray:
        with tf.device("/CPU:0"):
            if not int(table.size()):
                return _digest(b"")
            entries = np.hstack([tf.fingerprint(column).numpy() for column in table.export()]).view(np.uint64)
        return _digest(entries[np.argsort(entries[:, 0])].tobytes())

    return _TABLE_DIGEST.get_or_make(table, read)


def _digest(data: bytes) -> np.ndarray:
    return np.frombuffer(hashlib.sha256(data).digest(), np.uint8)


def alike(one: Any, other: Any) -> bool:
    """Whether two plain values are equal, up to the rounding in which one machine may differ from another."""
    if one is None or other is None:
        return True
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(alike(value, other[key]) for key, value in one.items())
    if isinstance(one, tuple) and isinstance(other, tuple):
        return len(one) == len(other) and all(map(alike, one, other))
    if not all(isinstance(value, int | float | np.ndarray) for value in (one, other)):
        return type(one) is type(other) and bool(one == other)
    one, other = np.asarray(one), np.asarray(other)
    if one.shape != other.shape or "f" not in (one.dtype.kind, other.dtype.kind):
        return np.array_equal(one, other)
    return np.allclose(one, other, rtol=_ROUNDING, atol=0, equal_nan=True)
