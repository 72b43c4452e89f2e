"""Which collectives this rank has reached, and whether it is waiting in one.

Every rank makes the same collectives on each channel, so a rank with a lower count has not yet arrived. A subset of
the ranks has channels of its own, which only its members count.
"""

import contextlib
import ctypes
import math
import sys
import time
from collections.abc import Iterator
from typing import Literal, NamedTuple

from hvdtrain.runtime.watch import gpu
from hvdtrain.runtime.wording import ranks_in_words
from hvdtrain.runtime.world import Subset

Channel = Literal["control", "user", "tensors", "end"]
# By the channel, or for a subset by the channel and the subset's serial.
Counts = dict[Channel | tuple[Channel, int], int]

# Our patch `count-by-process-set` has so many counters. The first is that of all ranks.
COUNTED_SETS = 1024

_EXCHANGE = "an exchange of tensors"
_Counters = ctypes.c_int64 * COUNTED_SETS


class Wait(NamedTuple):
    """One wait for other ranks. Two are equal only if this rank has made no progress between them.

    Attributes:
        where: What the rank waits in, in the words of a report.
        number: Tells this wait from the next one of its kind.
        grace: The seconds that the wait may last beyond the stall limit.
        error: The exception that the rank was handling, or passing through a `finally`, when it began to wait.
        among: The ranks that take part, unless all do.
    """

    where: str
    number: int
    grace: float = 0.0
    error: BaseException | None = None
    among: tuple[int, ...] = ()


def is_behind(own: Counts, other: Counts) -> bool:
    return any(own.get(channel, count) < count for channel, count in other.items())


def _among(subset: Subset, wait: Wait) -> Wait:
    return wait._replace(where=f"{wait.where} among {ranks_in_words(subset.ranks)}", among=subset.ranks)


class _Progress:
    """The training thread records its progress here, and the watchdog's threads read it."""

    def __init__(self) -> None:
        self._counts: Counts = {"control": 0, "user": 0, "end": 0}
        self._waits = 0
        self._wait: Wait | None = None
        self._tensors_started = self._tensors_finished = ctypes.c_int64(0)
        self._started_in_set = self._finished_in_set = _Counters()
        # Those that this rank is in, each with the tensors of earlier subsets that had its number.
        self._subsets: dict[Subset, int] = {}
        self._chiefs_work_ended = -math.inf

    def follow_tensors(self, horovod_library: ctypes.CDLL) -> None:
        """Read the counters that our patches add to Horovod."""
        self._tensors_finished = ctypes.c_int64.in_dll(horovod_library, "horovod_tensors_finished")
        self._tensors_started = ctypes.c_int64.in_dll(horovod_library, "horovod_tensors_started")
        self._finished_in_set = _Counters.in_dll(horovod_library, "horovod_finished_in_set")
        self._started_in_set = _Counters.in_dll(horovod_library, "horovod_started_in_set")

    def follow_subset(self, subset: Subset) -> None:
        """Count the collectives of a subset that this rank is in. Call before the first of them."""
        self._counts["control", subset.serial] = 0
        self._subsets[subset] = self._started_in_set[subset.number]

    def forget_subset(self, subset: Subset) -> None:
        del self._counts["control", subset.serial], self._subsets[subset]

    @contextlib.contextmanager
    def waiting(
        self, where: str, channel: Channel | None = None, grace: float = 0.0, subset: Subset | None = None
    ) -> Iterator[None]:
        """Surround a wait for other ranks. Give a `channel` if the wait is a collective, of all ranks or a `subset`."""
        if channel:
            self._counts[(channel, subset.serial) if subset else channel] += 1
        self._waits += 1
        wait = Wait(where, self._waits, grace, sys.exception())
        outer, self._wait = self._wait, _among(subset, wait) if subset else wait
        try:
            yield
        finally:
            self._wait = outer

    def current_wait(self) -> Wait | None:
        # Horovod counts a tensor on a GPU as finished once its operation is launched. If that operation hangs, it is
        # also what later tensors wait for, so it is named first.
        on_gpu = None if (number := gpu.operations.unfinished()) is None else Wait(gpu.OPERATION, number)
        return self._wait or on_gpu or self._exchange()

    def _exchange(self) -> Wait | None:
        for subset in list(self._subsets):
            if self._started_in_set[subset.number] > (finished := self._finished_in_set[subset.number]):
                return _among(subset, Wait(_EXCHANGE, finished))
        # A rank that has joined counts the tensors of the others, so it makes progress for as long as they do.
        started, finished = self._tensors_started.value, self._tensors_finished.value
        return Wait(_EXCHANGE, finished) if started > finished else None

    def host_is_waiting(self) -> bool:
        """Whether a collective is under way. One on a GPU counts only until all ranks have launched it."""
        return self._wait is not None or self._tensors_started.value > self._tensors_finished.value

    def tensors_started(self) -> int:
        return self._tensors_started.value

    def counts(self) -> Counts:
        counts = self._counts.copy()
        counts["tensors"] = self._started_in_set[0]
        for subset, earlier in self._subsets.copy().items():
            counts["tensors", subset.serial] = self._started_in_set[subset.number] - earlier
        return counts

    @contextlib.contextmanager
    def chiefs_work(self) -> Iterator[None]:
        """Surround work that only the chief does, unknown to the other ranks. Their wait meanwhile is not a stall."""
        is_nested, self._chiefs_work_ended = self._chiefs_work_ended == math.inf, math.inf
        try:
            yield
        finally:
            self._chiefs_work_ended = math.inf if is_nested else time.monotonic()

    def seconds_since_chiefs_work(self) -> float:
        return max(0.0, time.monotonic() - self._chiefs_work_ended)


# A process is one rank.
_progress = _Progress()
follow_tensors = _progress.follow_tensors
follow_subset = _progress.follow_subset
forget_subset = _progress.forget_subset
waiting = _progress.waiting
current_wait = _progress.current_wait
host_is_waiting = _progress.host_is_waiting
tensors_started = _progress.tensors_started
counts = _progress.counts
chiefs_work = _progress.chiefs_work
seconds_since_chiefs_work = _progress.seconds_since_chiefs_work
