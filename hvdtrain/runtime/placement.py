"""Which GPU or cores a rank takes. The choice is pure; `devices` acts on it."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from hvdtrain.runtime.errors import SetupError


@dataclass(frozen=True)
class Seat:
    """What one rank on a node is allowed to use."""

    cores: tuple[int, ...]
    gpus: int
    quota: float | None = None


@dataclass(frozen=True)
class Placement:
    gpu: int | None
    cores: tuple[int, ...]
    threads: int


def place(local_rank: int, seats: Sequence[Seat]) -> Placement:
    """The share of the rank `local_rank`, given the seats of all ranks on its node."""
    seat = seats[local_rank]
    sharers = [rank for rank, other in enumerate(seats) if other.cores == seat.cores]
    turn, count, cores = sharers.index(local_rank), len(sharers), seat.cores
    share = cores[turn * len(cores) // count : (turn + 1) * len(cores) // count]
    threads = len(share)
    if seat.quota is not None and seat.quota < len(cores):
        # Under a quota the cores are shared with strangers, and the kernel knows which are free.
        threads, share = min(threads, math.ceil(seat.quota / len(seats))), cores
    gpu = _choose_gpu(local_rank, len(seats), seat.gpus)
    if count > len(cores) or gpu is not None:
        share = cores
    return Placement(gpu, share, max(1, threads))


def _choose_gpu(local_rank: int, local_size: int, visible: int) -> int | None:
    if visible == 0:
        return None
    if visible >= local_size:
        return local_rank
    if visible == 1:
        # A scheduler that binds a GPU to each task shows every rank its own as index 0.
        return 0
    raise SetupError(
        f"{local_size} ranks on this node see only {visible} GPUs; "
        "start fewer ranks, or set CUDA_VISIBLE_DEVICES= to train on the CPU"
    )


def allowed_cores() -> tuple[int, ...]:
    """This process's CPUs, with the hardware threads of each core next to each other."""
    if not hasattr(os, "sched_getaffinity"):
        return tuple(range(os.cpu_count() or 1))
    return tuple(sorted(os.sched_getaffinity(0), key=lambda cpu: (_first_sibling(cpu), cpu)))


def _first_sibling(cpu: int) -> int:
    try:
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
        return int(siblings.replace("-", ",").split(",")[0])
    except (OSError, ValueError):
        return cpu


def cpu_quota(cgroup: Path = Path("/sys/fs/cgroup")) -> float | None:
    """The number of cores' time that a container may use, if it is limited."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = (int(word) for name in files for word in (cgroup / name).read_text().split())
        except (OSError, ValueError):
            continue
        if quota > 0:
            return quota / period
    return None


def usable_core_count() -> int:
    return place(0, [Seat(allowed_cores(), 0, cpu_quota())]).threads
