"""Pickling a call, and what comes of it, when its code may exist only in the caller's memory, as a notebook's does."""

import contextlib
import linecache
import marshal
import pickle
import sys
import types
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import cloudpickle

Call = Callable[[], object]


@dataclass(frozen=True)
class Definitions:
    """The classes and functions of a call that travel by value, since the ranks cannot import them.

    They come back as their numbers. Unpickled by value, a class would replace the methods of the caller's original
    with copies that no longer see its global variables.
    """

    members: list[Any]

    def dump(self, value: object, file: IO[bytes]) -> None:
        numbers = {id(member): number for number, member in enumerate(self.members)}

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, part: object) -> int | None:
                return numbers.get(id(part))

        Pickler(file).dump(value)

    def load(self, file: IO[bytes]) -> Any:
        members = self.members

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, number: int) -> object:
                return members[number]

        return Unpickler(file).load()


class _CallPickler(cloudpickle.Pickler):
    """Notes what the ranks need besides the objects themselves."""

    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file)
        self.definitions: list[Any] = []
        self.sources: dict[str, Any] = {}

    def reducer_override(self, part: Any) -> Any:
        if isinstance(part, types.CodeType):
            # A notebook's cell is in no file. AutoGraph and tracebacks find its source in this cache.
            if entry := linecache.cache.get(part.co_filename):
                self.sources[part.co_filename] = entry
            # cloudpickle would erase the name of the file.
            return marshal.loads, (marshal.dumps(part),)
        reduced = super().reducer_override(part)
        if isinstance(part, type | types.FunctionType) and reduced is not NotImplemented:
            self.definitions.append(part)
        return reduced


def dump_call(call: Call, file: IO[bytes]) -> Definitions:
    pickle.dump((sys.path, sys.argv), file)
    pickler = _CallPickler(file)
    pickler.dump(call)
    definitions = list(pickler.definitions)
    # An entry of one part is a function that would load the source.
    sources = {name: entry for name, entry in pickler.sources.items() if len(entry) > 1}
    pickler.dump((definitions, sources, _keras_registrations(definitions)))
    return Definitions(definitions)


def _keras_registrations(definitions: list[Any]) -> list[tuple[Callable[..., Any], list[str], object]]:
    """A decorator is not run again on the ranks, and without this one they would save models that cannot be loaded."""
    if (keras := sys.modules.get("keras")) is None:
        return []
    travelling = set(map(id, definitions))
    return [
        (keras.saving.register_keras_serializable, name.split(">", 1), member)
        for name, member in keras.saving.get_custom_objects().items()
        if id(member) in travelling and ">" in name
    ]


def load_call(file: IO[bytes]) -> tuple[Call, Definitions]:
    """Also gives this process the caller's `sys.path` and `sys.argv`."""
    sys.path[:], sys.argv[:] = pickle.load(file)
    unpickler = pickle.Unpickler(file)
    call = unpickler.load()
    definitions, sources, registrations = unpickler.load()
    linecache.cache.update(sources)
    for register, package_and_name, member in registrations:
        register(*package_and_name)(member)
    return call, Definitions(definitions)


class _Rebuilt:
    """Unpickles as an exception, without a call of its `__init__`, which may take other arguments than `args`."""

    def __init__(self, error: BaseException, attributes: dict[str, object]) -> None:
        self._parts = type(error), error.args, attributes

    def __reduce__(self) -> tuple[Callable[..., BaseException], tuple[object, ...]]:
        return _rebuild, self._parts


def _rebuild(kind: type[BaseException], args: tuple[object, ...], attributes: dict[str, object]) -> BaseException:
    error = kind.__new__(kind, *args)
    error.args = args
    vars(error).update(attributes)
    return error


def forms_of(error: BaseException) -> list[object]:
    """Objects that unpickle as `error`, or as ever less of it. Many exceptions do not survive plain pickling."""
    attributes = {}
    for name, value in vars(error).items():
        with contextlib.suppress(Exception):
            cloudpickle.dumps(value)
            attributes[name] = value
    return [error, _Rebuilt(error, attributes), _Rebuilt(error, {})]
