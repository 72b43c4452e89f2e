"""Small Python objects between ranks, over a communicator of our own.

Every call begins by agreeing on its `topic`. Ranks that have taken different paths through a script
then get an error that says so, where they would otherwise wait for ever or read each other's messages.
"""

import time
import zlib
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import numpy as np

from hvdtrain.runtime import world
from hvdtrain.runtime.errors import InputError

T = TypeVar("T")
P = ParamSpec("P")

_LEAVING = "the end of the script"
_BUSY_SECONDS = 0.005

_comm: Any = None
_chief_is_alone = False


def connect(comm: Any) -> None:
    from mpi4py.util import pkl5

    global _comm
    # Unlike the plain methods, pkl5 carries objects over 2 GB, and arrays without a copy.
    _comm = pkl5.Intracomm(comm.Dup())


def require_all_ranks(action: str) -> None:
    """Refuse a collective inside `on_chief`, where the other ranks would never join it."""
    if _chief_is_alone:
        raise InputError(f"{action} needs every rank, so it cannot run inside on_chief; move it outside")


def _meet(topic: str) -> list[str]:
    """Wait for all ranks. Returns their topics if those differ, and otherwise nothing."""
    codes = np.empty(_comm.Get_size(), np.int64)
    own = np.array([zlib.crc32(topic.encode())], np.int64)
    request = _comm.Iallgather(own, codes)
    patience = time.monotonic() + _BUSY_SECONDS
    while not request.Test():
        # A long wait leaves the core to whoever is being waited for.
        time.sleep(0.001 if time.monotonic() > patience else 0)
    return [] if (codes == own).all() else _comm.allgather(topic)


def _agree(topic: str) -> None:
    require_all_ranks(topic)
    if topics := _meet(topic):
        other = next(rank for rank, name in enumerate(topics) if name != topics[0])
        raise RuntimeError(
            f"the ranks are out of step: rank 0 is at {topics[0]}, and rank {other} at {topics[other]}; "
            "every rank must make the same hvdtrain calls in the same order"
        )


def collect(topic: str, value: T) -> list[T]:
    """The `value` of every rank, in rank order. Every rank must call."""
    if world.current().size == 1:
        return [value]
    _agree(topic)
    return list(_comm.allgather(value))


def share(topic: str, value: T, root: int = 0) -> T:
    """The `value` of the rank `root`. Every rank must call."""
    if world.current().size == 1:
        return value
    _agree(topic)
    received = _comm.bcast(value, root)
    return value if world.current().rank == root else received


def on_chief(function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
    """Call `function` on the chief alone while the others wait, and return its result on every rank.

    Every rank must call. The result must be picklable. An `InputError` or `OSError` is raised on every
    rank, so that all can handle it alike; any other error is the chief's, and ends the job.
    """
    global _chief_is_alone
    if _chief_is_alone or world.current().size == 1:
        return function(*args, **kwargs)
    result: Any = None
    failure: Exception | None = None
    if world.current().is_chief:
        _chief_is_alone = True
        try:
            result = function(*args, **kwargs)
        except (InputError, OSError) as error:
            failure = error
        finally:
            _chief_is_alone = False
    result, failure = share("on_chief", (result, failure))
    if failure is not None:
        raise failure
    return result


def leave() -> None:
    """Wait until all ranks have ended. Any that waits for this one elsewhere gets an error."""
    while _meet(_LEAVING):
        pass
