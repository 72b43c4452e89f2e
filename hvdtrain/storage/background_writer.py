"""The thread on which the chief writes checkpoints, and other ranks send their shards, while training goes on."""

import contextlib
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

# Each pending checkpoint holds a copy of the model in host memory.
_MOST_PENDING = 2


class BackgroundWriter:
    """`wait_for_room` and `wait_for_all` raise the error of a task that has failed."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "hvdtrain-checkpoint")
        self._pending: deque[Future[None]] = deque()

    def submit(self, task: Callable[[], None]) -> None:
        self._pending.append(self._thread.submit(task))

    def wait_for_room(self) -> None:
        self._wait_until(_MOST_PENDING - 1)

    def wait_for_all(self) -> None:
        self._wait_until(0)

    def _wait_until(self, most_pending: int) -> None:
        while self._pending and (len(self._pending) > most_pending or self._pending[0].done()):
            self._pending.popleft().result()

    def finish_with(self, task: Callable[[], None], seconds: float) -> None:
        """Run `task` after all the pending ones, and wait for it for at most `seconds`."""
        if all(future.done() for future in self._pending):
            return task()
        self.submit(task)
        with contextlib.suppress(TimeoutError):
            self._pending[-1].result(seconds)
