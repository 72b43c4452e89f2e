"""A contender's side of the benchmark: it trains for a turn, reports the time, and waits for its next."""

import os
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from multiprocessing import connection
from typing import Any

import numpy as np

from hvdtrain.tools.bench.subjects import SUBJECTS, Subject
from hvdtrain.tools.verify import sketch

ADDRESS = "BENCHMARK_ADDRESS"
RANK, RANKS = (int(os.environ.get(f"OMPI_COMM_WORLD_{name}", alone)) for name, alone in (("RANK", 0), ("SIZE", 1)))


@dataclass(frozen=True)
class Heat:
    """One model at one batch size. A turn is one pass over its examples, and the first is a warm-up."""

    model: str
    per_rank: int
    steps: int
    turns: int = 0

    @property
    def subject(self) -> Subject:
        return SUBJECTS[self.model]

    def examples(self, ranks: int = 1, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
        return self.subject.examples(self.per_rank * ranks * self.steps, seed)


class Turns:
    """Between its turns the referee suspends the process, since some contenders spin while idle."""

    def __init__(self) -> None:
        self._referee = connection.Client(os.environ[ADDRESS])
        self._paused = self._began = 0.0

    def _report(self, value: Any) -> Any:
        ended = time.monotonic()
        self._referee.send(value)
        order = self._referee.recv()
        self._began = time.monotonic()
        self._paused += self._began - ended
        return order

    def heats(self) -> Iterator[Heat]:
        while heat := self._report(os.getpid()):
            yield heat

    def end_turn(self) -> None:
        self._report(time.monotonic() - self._began)

    def end_heat(self, trainable: Iterable[Any]) -> None:
        sizes, sketches = zip(*((array.size, sketch.of(array)) for array in trainable), strict=True)
        assert np.isfinite(sketches).all()
        self._report((sum(sizes), np.array(sketches)))

    def monotonic(self) -> float:
        """A clock that stands still between turns."""
        return time.monotonic() - self._paused


def take_cores() -> int:
    """Keep to this rank's share of the cores, as an hvdtrain rank does, and return their number."""
    cores = sorted(os.sched_getaffinity(0))[RANK::RANKS]
    for thread in os.listdir("/proc/self/task"):  # noqa: PTH208
        os.sched_setaffinity(int(thread), cores)
    return len(cores)


def pin_tensorflow(tf: Any) -> None:
    if RANKS > 1:
        tf.config.threading.set_intra_op_parallelism_threads(cores := take_cores())
        tf.config.threading.set_inter_op_parallelism_threads(cores)
