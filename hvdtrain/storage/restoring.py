"""Giving every rank its variables from a checkpoint that one rank reads, a few megabytes at a time."""

import zipfile
from collections.abc import Iterator

import numpy as np

from hvdtrain.backend import moments, owners, private
from hvdtrain.backend.shards import SHARD
from hvdtrain.backend.variables import Variable, variables_of
from hvdtrain.errors import InputError
from hvdtrain.runtime import control, world
from hvdtrain.runtime.watch import pace
from hvdtrain.storage import streamed
from hvdtrain.storage.checkpoint import Checkpoint, State, group_of
from hvdtrain.storage.streamed import Streamed


def restore(state: State, saved: Checkpoint) -> None:
    """Every rank must call."""
    pairs = [
        pair
        for name, value in state.items()
        for pair in zip(variables_of(value), saved.arrays.get(group_of(name), []), strict=True)
    ]
    pieces = _broadcast([array for _, array in pairs if isinstance(array, Streamed)], saved.holder)
    with moments.following(layer for root in owners.layers_among(state) for layer in private.layers_of(root)):
        for variable, array in pairs:
            variable.assign(_own(variable, array, pieces) if isinstance(array, Streamed) else array)


def _own(variable: Variable, array: Streamed, pieces: Iterator[np.ndarray]) -> np.ndarray:
    """Takes all of the array's pieces, and keeps what the variable holds on this rank."""
    _, start, stop = shard.span if (shard := SHARD.get(variable)) else (0, 0, array.size)
    own, done = np.empty(stop - start, array.dtype), 0
    while done < array.size:
        piece = next(pieces)
        first, end = max(start, done), min(stop, done + piece.size)
        if first < end:
            own[first - start : end - start] = piece[first - done : end - done]
        done += piece.size
    return streamed.unpacked(own.reshape(shard.shape if shard else array.shape))


def _broadcast(arrays: list[Streamed], holder: int) -> Iterator[np.ndarray]:
    """The pieces of all the arrays. Small ones travel together."""
    is_alone = not control.has_other_ranks()
    reads = is_alone or world.current().rank == holder
    pieces = (piece for array in arrays if reads for piece in streamed.pieces_of(array))
    while True:
        with pace.patient():
            load = _next_load(pieces)
        if not is_alone:
            load = control.broadcast("the reading of a checkpoint", load, holder, control.FILE_SECONDS)
        if isinstance(load, InputError):
            raise load
        yield from load


def _next_load(pieces: Iterator[np.ndarray]) -> list[np.ndarray] | InputError:
    load, size = [], 0
    try:
        for piece in pieces:
            load.append(piece)
            if (size := size + piece.nbytes) >= streamed.PIECE_BYTES:
                break
    except (OSError, EOFError, ValueError, zipfile.BadZipFile) as error:
        return InputError(f"the checkpoint changed or was lost while it was being read ({error}); run again")
    return load
