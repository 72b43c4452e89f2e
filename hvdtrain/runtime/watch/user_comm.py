"""`World.comm`: an ordinary mpi4py communicator, except that the watchdog sees who waits in it."""

import functools
import threading
from typing import Any

from hvdtrain.runtime.watch import arrivals

_COLLECTIVES = [
    *("allgather", "allreduce", "alltoall", "barrier", "bcast", "exscan", "gather", "reduce", "scan", "scatter"),
    *("Allgather", "Allreduce", "Alltoall", "Barrier", "Bcast", "Exscan", "Gather", "Reduce", "Scan", "Scatter"),
    *("Allgatherv", "Alltoallv", "Gatherv", "Reduce_scatter", "Scatterv"),
]
_PAIRWISE = ["probe", "recv", "send", "sendrecv", "ssend", "Probe", "Recv", "Send", "Sendrecv", "Ssend"]


def duplicate(comm: Any) -> Any:
    """Every rank must call."""

    def watched(name: str) -> Any:
        plain = getattr(type(comm), name)

        @functools.wraps(plain)
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            if threading.current_thread() is not threading.main_thread():
                return plain(self, *args, **kwargs)
            # Communicators made from this one share its class, but need not span all ranks.
            with arrivals.waiting(f"comm.{name}", "user" if self is own and name in _COLLECTIVES else None):
                return plain(self, *args, **kwargs)

        return method

    own = type("Intracomm", (type(comm),), {name: watched(name) for name in _COLLECTIVES + _PAIRWISE})(comm.Dup())
    return own
