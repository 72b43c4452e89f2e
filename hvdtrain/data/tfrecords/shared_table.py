"""A table of integers that the ranks fill together, and that each host holds once.

The table lies in a file without a name, so the kernel frees it when the last rank lets go of it, even by being killed.
"""

import contextlib
import mmap
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from hvdtrain.runtime import control, world

# MPI needs a buffer as large as a message, so the table travels in pieces of this many entries.
_PIECE = 2**17

# The place in the table at which some entries begin, and those entries.
Part = tuple[int, np.ndarray]


class _Address(NamedTuple):
    """Where the other ranks of a host find the file."""

    path: Path
    status: os.stat_result


def assemble(topic: str, length: int, own_parts: Iterable[Part]) -> np.ndarray:
    """The read-only int64 table of all ranks' parts, which must not overlap. Any other ranks must call too."""
    if not control.has_other_ranks():
        _fill(table := np.zeros(length, np.int64), own_parts)
    else:
        table, is_holder = _zeros_of_host(topic, length)
        _fill(table, own_parts)
        _sum_over_holders(topic, table, is_holder=is_holder)
    table.flags.writeable = False
    return table


def _fill(table: np.ndarray, parts: Iterable[Part]) -> None:
    for start, entries in parts:
        table[start : start + len(entries)] = entries


def _zeros_of_host(topic: str, length: int) -> tuple[np.ndarray, bool]:
    """The table, and whether this rank made it. A rank that cannot reach its host's table makes one of its own."""
    from mpi4py import MPI

    with control.barrier(topic), contextlib.ExitStack() as cleanup:
        host = control.communicator().Split_type(MPI.COMM_TYPE_SHARED, key=world.current().rank)
        is_first, address = host.Get_rank() == 0, None
        if is_first:
            with contextlib.suppress(OSError):
                address = cleanup.enter_context(_unnamed_file(8 * length))
        address = host.bcast(address)
        shared = _mapped(address) if address else None
        # The address is valid only while the first rank has the file open.
        host.Barrier()
        host.Free()
    return (np.zeros(length, np.int64), True) if shared is None else (shared, is_first)


@contextlib.contextmanager
def _unnamed_file(size: int) -> Iterator[_Address]:
    with _create() as file:
        # If room ran out only while the mapped file was being written, the rank would die of SIGBUS.
        os.posix_fallocate(file.fileno(), 0, size)
        yield _Address(Path(f"/proc/{os.getpid()}/fd/{file.fileno()}"), os.fstat(file.fileno()))


def _create() -> IO[bytes]:
    # A Python that was built for an old C library, as conda's may be, has no memfd_create.
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("hvdtrain-table"), "r+b")
    return tempfile.TemporaryFile()


def _mapped(address: _Address) -> np.ndarray | None:
    with contextlib.suppress(OSError):
        # In a container of its own, a rank may find some other process under the same number.
        if os.path.samestat(address.path.stat(), address.status):
            with address.path.open("r+b") as file:
                return np.frombuffer(mmap.mmap(file.fileno(), 0), np.int64)
    return None


def _sum_over_holders(topic: str, table: np.ndarray, *, is_holder: bool) -> None:
    """Each entry has been written in one copy of the table, and is zero in all others."""
    from mpi4py import MPI

    with control.barrier(topic):
        holders = control.communicator().Split(0 if is_holder else MPI.UNDEFINED, world.current().rank)
        if is_holder:
            for start in range(0, len(table), _PIECE):
                holders.Allreduce(MPI.IN_PLACE, table[start : start + _PIECE])
            holders.Free()
    # No rank may read before its host's table is whole.
    with control.barrier(topic):
        pass
