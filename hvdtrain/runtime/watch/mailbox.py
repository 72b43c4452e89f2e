"""Questions between ranks that a thread answers, so that a rank which is blocked still does."""

import itertools
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any

Handler = Callable[[int, Any], Any]

# Each look takes the interpreter's lock from the thread that trains.
_IDLE_SECONDS = 0.1
_BUSY_SECONDS = 0.002
_STAY_BUSY_SECONDS = 0.2


class Mailbox:
    """Any thread may call. Nothing here blocks on a rank that is dead or frozen."""

    def __init__(self, comm: Any) -> None:
        self._comm = comm.Dup()
        self.rank, self.size = comm.Get_rank(), comm.Get_size()
        self._handlers: dict[str, Handler] = {}
        self._answers: dict[int, dict[int, Any]] = {}
        self._numbers = itertools.count(1)
        self._outgoing: list[Any] = []
        self._sending = threading.Lock()
        self._busy_until = 0.0
        self._roused, self.closed = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._deliver, name="hvdtrain-watch-mail", daemon=True)

    def serve(self, kind: str, handler: Handler) -> None:
        """Answer messages of this kind with `handler(sender, content)`, which must not wait."""
        self._handlers[kind] = handler

    def open(self) -> None:
        self._thread.start()

    def close(self) -> None:
        with self._sending:
            self.closed.set()
        self._roused.set()
        self._thread.join()

    def tell(self, ranks: Iterable[int], kind: str, content: Any = None, number: int = 0) -> None:
        with self._sending:
            if not self.closed.is_set():
                self._outgoing += [self._comm.isend((kind, number, content), rank) for rank in ranks]
        self._busy_until = time.monotonic() + _STAY_BUSY_SECONDS
        self._roused.set()

    def ask(self, ranks: Iterable[int], kind: str, content: Any = None, *, seconds: float) -> dict[int, Any]:
        """The answers of those `ranks` that give one in time."""
        ranks, number = list(ranks), next(self._numbers)
        self._answers[number] = {}
        self.tell(ranks, kind, content, number)
        deadline = time.monotonic() + seconds
        while len(self._answers[number]) < len(ranks) and time.monotonic() < deadline and not self.closed.is_set():
            time.sleep(_BUSY_SECONDS)
        return dict(self._answers.pop(number))

    def _deliver(self) -> None:
        from mpi4py import MPI

        incoming: list[tuple[int, Any]] = []
        status = MPI.Status()
        while not self.closed.is_set():
            # A probe can fetch a message that only the next one sees.
            while message := self._comm.improbe(status=status) or self._comm.improbe(status=status):
                incoming.append((status.Get_source(), message.irecv()))
            for entry in list(incoming):
                arrived, letter = entry[1].test()
                if arrived:
                    incoming = [other for other in incoming if other is not entry]
                    self._handle(entry[0], *letter)
            with self._sending:
                self._outgoing = [request for request in self._outgoing if not request.Test()]
            self._roused.wait(_BUSY_SECONDS if time.monotonic() < self._busy_until else _IDLE_SECONDS)
            self._roused.clear()

    def _handle(self, sender: int, kind: str, number: int, content: Any) -> None:
        if kind == "answer":
            self._answers.get(number, {})[sender] = content
            return
        answer = self._handlers[kind](sender, content)
        if number:
            self.tell([sender], "answer", answer, number)
