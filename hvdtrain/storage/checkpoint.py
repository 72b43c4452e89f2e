"""The checkpoint file: a zip of `meta.json` and one `.npy` for each array. See docs/reference/checkpoint-format.md."""

import functools
import json
import zipfile
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from hvdtrain.backend.variables import Variable, first_difference, layout_of, variables_of
from hvdtrain.errors import InputError
from hvdtrain.files import archives, atomic, json_text, limits
from hvdtrain.files.drivers import RemoteError
from hvdtrain.files.locations import Location
from hvdtrain.storage import streamed
from hvdtrain.storage.records import Json
from hvdtrain.storage.streamed import Array, Streamed

FORMAT = 1
_STATE = "state/"

# The models, optimizers, metrics and variables of a run, by name.
State = Mapping[str, object]


class Damaged(Exception):
    """The file is not a whole checkpoint."""


@dataclass(frozen=True)
class Checkpoint:
    """In one that has been read, the variables are `Streamed`, and only the rank `holder` can stream them."""

    meta: Json
    arrays: Mapping[str, Sequence[Array]]
    holder: int = 0

    def loaded(self, group: str) -> list[np.ndarray]:
        """The arrays of a group that holds no variables, if it is there."""
        return [streamed.unpacked(array) for array in self.arrays.get(group, []) if not isinstance(array, Streamed)]

    def without_variables(self) -> "Checkpoint":
        return Checkpoint(self.meta, {name: group for name, group in self.arrays.items() if not holds_variables(name)})

    def plus(self, other: "Checkpoint") -> "Checkpoint":
        return Checkpoint(self.meta | other.meta, {**self.arrays, **other.arrays})

    def write(self, path: Path) -> None:
        meta = {
            "format": FORMAT,
            **self.meta,
            "arrays": {name: len(group) for name, group in self.arrays.items()},
        }
        with atomic.replacing(path) as partial, zipfile.ZipFile(partial, "w") as archive:
            archive.writestr("meta.json", json.dumps(meta, indent=1))
            for name, group in self.arrays.items():
                for index, array in enumerate(group):
                    with archive.open(f"{name}/{index}.npy", "w", force_zip64=True) as member:
                        _write_array(
                            member, array if isinstance(array, Streamed) else streamed.packed(np.asarray(array))
                        )

    @staticmethod
    @limits.within_memory
    def read(path: Location, groups: Container[str] | None = None) -> "Checkpoint":
        """Check all of it, or of its `groups`, for damage. The file stays open for streaming, even if it is deleted."""
        try:
            file = path.open("rb")
        except RemoteError as error:
            # A file that cannot be opened is not damaged, unless its storage says so.
            raise (Damaged(error.strerror) if error.is_damage else error) from None
        try:
            return _unpack(archives.opened(file, path), path, groups)
        except (InputError, MemoryError):
            raise
        except Exception as error:
            # A damaged file can raise almost any exception, depending on where the damage is.
            raise Damaged(str(error) or type(error).__name__) from error


def group_of(name: str) -> str:
    """The key in a checkpoint's arrays, for the variables of the object `name`."""
    return f"{_STATE}{name}"


def holds_variables(group: str) -> bool:
    return group.startswith(_STATE)


def _write_array(member: IO[bytes], array: Array) -> None:
    # The .npy format has no bfloat16 and no float8. float32 holds them exactly.
    is_numpys = array.dtype.kind in "biufcS" and array.dtype.type.__module__ == "numpy"
    dtype = array.dtype if is_numpys else np.dtype(np.float32)
    np.lib.format.write_array_header_1_0(member, {"descr": dtype.str, "fortran_order": False, "shape": array.shape})
    for piece in streamed.pieces_of(array):
        member.write(np.ascontiguousarray(piece, dtype).view(np.uint8).data)


def _unpack(archive: zipfile.ZipFile, path: Location, groups: Container[str] | None) -> Checkpoint:
    archives.require_modest(archive)
    meta = json_text.parse(archives.read(archive, "meta.json", limits.CHECKPOINT_META), f"meta.json in {path}")
    if meta["format"] > FORMAT:
        raise InputError(f"{path} has format {meta['format']}, from a later release; upgrade hvdtrain")
    arrays: dict[str, Sequence[Array]] = {}
    for name, count in meta.pop("arrays").items():
        if groups is None or name in groups:
            read = _checked if holds_variables(name) else archives.array
            arrays[name] = [read(archive, f"{name}/{index}") for index in range(count)]
    return Checkpoint(meta, arrays)


def _checked(archive: zipfile.ZipFile, name: str) -> Streamed:
    """The member `name.npy`, after reading it once for its checksum."""
    with archive.open(f"{name}.npy") as member:
        shape, dtype = _header(member)
    array = Streamed(shape, dtype, functools.partial(_pieces, archive, name))
    if sum(piece.size for piece in streamed.pieces_of(array)) != array.size:
        raise ValueError(f"{name}.npy is cut short")
    return array


def _header(member: IO[bytes]) -> tuple[tuple[int, ...], np.dtype]:
    np.lib.format.read_magic(member)
    shape, is_by_columns, dtype = np.lib.format.read_array_header_1_0(member)
    if is_by_columns:
        raise ValueError("an array is stored by columns")
    return shape, dtype


def _pieces(archive: zipfile.ZipFile, name: str) -> Iterator[np.ndarray]:
    with archive.open(f"{name}.npy") as member:
        _, dtype = _header(member)
        while piece := member.read(max(1, streamed.PIECE_BYTES // dtype.itemsize) * dtype.itemsize):
            yield np.frombuffer(piece, dtype)


def capture(state: State, read: Callable[[Variable], Array]) -> Checkpoint:
    """The layouts and values of the variables of each named object."""
    groups = {name: variables_of(value) for name, value in state.items()}
    layouts = {name: layout_of(variables) for name, variables in groups.items()}
    return Checkpoint({"state": layouts}, {group_of(name): list(map(read, group)) for name, group in groups.items()})


def first_mismatch(saved: Checkpoint, name: str, value: object) -> tuple[str, str] | None:
    """Descriptions of the first variable that differs: as saved under `name`, and in `value`."""
    stored = [(path, tuple(shape), dtype) for path, shape, dtype in saved.meta["state"].get(name, [])]
    return first_difference(stored, layout_of(variables_of(value)))


def require_compatible(state: State, saved: Checkpoint, source: str) -> None:
    """Raise unless `saved` has exactly one value, of the right shape and type, for each variable of `state`."""
    for name in {**saved.meta["state"], **state}:
        if difference := first_mismatch(saved, name, state.get(name, [])):
            raise InputError(
                f"{source} holds a run of another {name}: it has {difference[0]} where this one has "
                f"{difference[1]}; build the same {name}, or choose another run folder"
            )
