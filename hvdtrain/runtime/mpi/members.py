"""Which of the launcher's processes form the job. A script may choose some, as with Horovod's `init(comm=...)`."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from hvdtrain.errors import InputError
from hvdtrain.runtime import supervision
from hvdtrain.runtime.mpi import mpi_start
from hvdtrain.runtime.wording import ranks_in_words

if TYPE_CHECKING:
    from mpi4py import MPI


def ranks_of(comm: MPI.Comm, within: MPI.Comm) -> list[int]:
    """The rank in `within` of each process of `comm`. It is negative for one that `within` lacks."""
    from mpi4py import MPI

    if comm == MPI.COMM_NULL:
        return []
    return MPI.Group.Translate_ranks(comm.Get_group(), range(comm.Get_size()), within.Get_group())


def named_by(comm: object) -> list[int]:
    """The ranks in `COMM_WORLD` of a communicator or a list. None and an empty list stand for all."""
    from mpi4py import MPI

    size = MPI.COMM_WORLD.Get_size()
    if isinstance(comm, MPI.Comm):
        return ranks_of(comm, MPI.COMM_WORLD)
    ranks: list[Any] = list(comm) if isinstance(comm, Iterable) else [] if comm is None else [None]
    if not all(isinstance(r, numbers.Integral) and 0 <= int(r) < size for r in ranks) or len(set(ranks)) < len(ranks):
        raise InputError(f"comm is {comm!r}; give an mpi4py communicator, or a list of distinct ranks below {size}")
    return list(map(int, ranks or range(size)))


def gather(comm: object, seconds: float) -> MPI.Intracomm:
    """The communicator of the job, once all its processes have called. The process exits if that takes `seconds`."""
    from mpi4py import MPI

    launched, ranks = MPI.COMM_WORLD, named_by(comm)
    if launched.Get_rank() not in ranks:
        raise InputError(
            f"comm has {ranks_in_words(ranks) if ranks else 'no ranks'}, and this is rank {launched.Get_rank()}; "
            "give each process a comm that it is in, or call init only on those that are"
        )
    is_all = ranks == list(range(launched.Get_size()))
    if supervision.orders() and not is_all:
        raise InputError("a job that restarts itself needs all ranks in their order; use process sets in place of comm")
    with mpi_start.deadline(seconds):
        job = launched if is_all else MPI.Intracomm(launched.Create_group(launched.Get_group().Incl(ranks)))
        job.Barrier()
    return job
