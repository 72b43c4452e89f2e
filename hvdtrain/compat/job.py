"""This process's place in the job."""

from dataclasses import dataclass
from types import ModuleType

from hvdtrain.compat import build
from hvdtrain.errors import InputError
from hvdtrain.runtime import world
from hvdtrain.runtime.world import World


@dataclass
class Session:
    """The time between `init` and `shutdown`. Horovod's interface has one for the process."""

    world: World | None = None


session = Session()


def shutdown() -> None:
    """Undo `init`, which may be called again. MPI itself runs until the process ends."""
    session.world = None


def is_initialized() -> bool:
    return session.world is not None


def place() -> World:
    if session.world is None:
        raise InputError("Horovod has not been initialized; call hvd.init() first")
    return session.world


def has_other_ranks() -> bool:
    return (found := world.existing()) is not None and found.size > 1


def rank() -> int:
    return place().rank


def size() -> int:
    return place().size


def local_rank() -> int:
    return place().local_rank


def local_size() -> int:
    return place().local_size


def running_library() -> ModuleType:
    place()
    return build.library()


def cross_rank() -> int:
    """This process's rank among those that have its local rank, one on each machine."""
    return int(running_library().cross_rank())


def cross_size() -> int:
    return int(running_library().cross_size())


def is_homogeneous() -> bool:
    """Whether every machine has the same number of ranks."""
    return bool(running_library().is_homogeneous())


def mpi_threads_supported() -> bool:
    return bool(running_library().mpi_threads_supported())


def mpi_enabled() -> bool:
    return bool(running_library().mpi_enabled())


def gloo_enabled() -> bool:
    return bool(running_library().gloo_enabled())
