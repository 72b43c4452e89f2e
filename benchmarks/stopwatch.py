"""What every contender shares: the data, the number of steps, and the way to report."""

import itertools
import json
import sys
import time
import zlib
from collections.abc import Sequence

import numpy as np

PER_RANK = 64
WARM_UP = 20
TIMED = 100
STEPS = WARM_UP + TIMED
MARK = "RESULT "


def digits(count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """Noise in MNIST's shape. The time of a step does not depend on the values."""
    rng = np.random.default_rng(seed)
    return rng.integers(256, size=(count, 28, 28, 1), dtype=np.uint8), rng.integers(10, size=count, dtype=np.uint8)


class Stopwatch:
    """Times the whole loop, input included, from the end of the warm-up."""

    def __init__(self) -> None:
        self._ticks: list[float] = []

    def tick(self, steps: int = 1) -> None:
        self._ticks += [time.perf_counter()] * steps

    def report(self, weights: Sequence[np.ndarray]) -> None:
        assert len(self._ticks) == STEPS
        milliseconds = 1000 * (self._ticks[-1] - self._ticks[WARM_UP - 1]) / TIMED
        # Other tenants of a shared host only ever add time, so the quickest stretch is the least disturbed.
        marks = self._ticks[WARM_UP - 1 :: WARM_UP]
        quickest = 1000 * min(end - start for start, end in itertools.pairwise(marks)) / WARM_UP
        checksum = zlib.crc32(b"".join(weight.tobytes() for weight in weights))
        sys.stdout.write(MARK + json.dumps({"ms": milliseconds, "quickest": quickest, "weights": checksum}) + "\n")
