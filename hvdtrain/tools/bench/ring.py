"""The cost model of a ring: what an exchange takes on any number of ranks, from what one took on a few."""

from dataclasses import dataclass
from typing import Self

PROJECTED = tuple(2**power for power in range(1, 10))
# Gradients can travel while the backward pass runs, which is about this part of a step's computing.
_BACKWARD = 2 / 3


@dataclass(frozen=True)
class Traffic:
    """What one rank sends in a step. Dense gradients are summed, and sparse ones gathered."""

    sums: int
    summed_bytes: int
    gathers: int
    gathered_bytes: int


@dataclass(frozen=True)
class Link:
    """`latency_seconds` is that of one hop, and `overhead_seconds` what a message costs besides its hops."""

    latency_seconds: float
    bytes_per_second: float
    overhead_seconds: float

    @classmethod
    def fitted(cls, ranks: int, hop: float, small: float, large: float, large_bytes: int) -> Self:
        """From the seconds of one hop, of the sum of one number, and of the sum of `large_bytes`."""
        carried = 2 * (ranks - 1) / ranks * large_bytes
        return cls(hop, carried / max(large - small, 1e-9), max(small - 2 * (ranks - 1) * hop, 0.0))

    def seconds(self, traffic: Traffic, ranks: int) -> float:
        """A sum goes round the ring twice, an Nth at each hop. A gather goes round once, one rank's part a hop."""
        if ranks == 1:
            return 0.0
        hops = (ranks - 1) * (2 * traffic.sums + traffic.gathers)
        carried = (ranks - 1) * (2 * traffic.summed_bytes / ranks + traffic.gathered_bytes)
        overhead = (traffic.sums + traffic.gathers) * self.overhead_seconds
        return overhead + hops * self.latency_seconds + carried / self.bytes_per_second


def efficiencies(input_seconds: float, compute_seconds: float, exchange_seconds: float) -> tuple[float, float]:
    """In weak scaling: if the exchange follows the backward pass, and if it runs beside all of it."""
    alone = input_seconds + compute_seconds
    uncovered = max(exchange_seconds - _BACKWARD * compute_seconds, 0.0)
    return alone / (alone + exchange_seconds), alone / (alone + uncovered)
