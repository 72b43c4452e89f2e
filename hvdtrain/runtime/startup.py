"""Starting MPI, TensorFlow and Horovod, in the order that each needs."""

import atexit
import numbers
import secrets
import sys
from typing import Any

from hvdtrain.runtime import (
    control,
    environment,
    failure,
    horovod_build,
    mpi_library,
    notices,
    startup_noise,
    world,
)
from hvdtrain.runtime.errors import InputError, SetupError
from hvdtrain.runtime.world import World

_SEED_LIMIT = 2**32


def start(seed: int | None, *, alone: bool = False) -> World:
    """Make this process a rank, or return the world that it is already in.

    With `alone`, each process is placed as a rank but then forms a world of its own, and Horovod is
    never started: the speed that no data-parallel step can beat.
    """
    if seed is not None and not (isinstance(seed, numbers.Integral) and 0 <= seed < _SEED_LIMIT):
        raise InputError(f"seed {seed!r} is not a whole number from 0 to {_SEED_LIMIT - 1}; choose one that is")
    if existing := world.existing():
        if seed is not None and seed != existing.seed:
            raise InputError(f"hvdtrain is already running with seed {existing.seed}, not {seed}; call init once")
        return existing
    too_late = "tensorflow" in sys.modules and "TF_ENABLE_ONEDNN_OPTS" in environment.missing_defaults()
    environment.apply_defaults()
    horovod_build.ensure()
    mpi = _start_mpi()
    everyone = mpi.COMM_WORLD
    node = everyone.Split_type(mpi.COMM_TYPE_SHARED, key=everyone.Get_rank())
    with startup_noise.filtered(speak=everyone.Get_rank() == 0):
        import horovod.tensorflow as hvd
        import keras

        from hvdtrain.runtime import devices

        if keras.backend.backend() != "tensorflow":
            raise SetupError(f"Keras runs on {keras.backend.backend()}; set KERAS_BACKEND=tensorflow")
        device = devices.claim(node)
    if alone:
        everyone = node = mpi.COMM_SELF
    else:
        _start_horovod(hvd, everyone)
    place = World(
        rank=everyone.Get_rank(),
        size=everyone.Get_size(),
        local_rank=node.Get_rank(),
        local_size=node.Get_size(),
        device=device,
        seed=_common_seed(everyone, seed),
        comm=everyone.Dup(),
    )
    world.establish(place, seed_was_drawn=seed is None)
    keras.utils.set_random_seed(place.seed)
    _warn_of_lost_speed(place, hvd, onednn_too_late=too_late)
    return place


def _start_mpi() -> Any:
    # MPI is ours to start and end. Were it Horovod's, its shutdown would end MPI under mpi4py.
    launch = environment.launch()
    mpi = mpi_library.load()
    if not mpi.Is_initialized():
        mpi.Init_thread(mpi.THREAD_MULTIPLE)
        atexit.register(lambda: mpi.Is_finalized() or mpi.Finalize())
    size = mpi.COMM_WORLD.Get_size()
    if size > 1:
        failure.abort_on_error(mpi.COMM_WORLD)
    if launch and launch.size not in (None, size):
        fix = "add --mpi=pmix to srun" if launch.launcher == "srun" else "use `hvdtrain run`, or that MPI's mpirun"
        raise SetupError(
            f"{launch.launcher} started {launch.size} processes, but {mpi_library.loaded_release()} "
            f"sees a world of {size}; {fix}"
        )
    if mpi.Query_thread() != mpi.THREAD_MULTIPLE:
        raise SetupError("this MPI lacks MPI_THREAD_MULTIPLE, which Horovod and mpi4py need; load one that has it")
    return mpi


def _start_horovod(hvd: Any, everyone: Any) -> None:
    control.connect(everyone)
    # Exit handlers run last first: Horovod's own ends the collectives that others wait in, and then this.
    atexit.register(control.leave)
    hvd.init()
    if hvd.size() != everyone.Get_size():
        raise SetupError(
            f"Horovod sees {hvd.size()} ranks and mpi4py {everyone.Get_size()}, so they use different "
            "MPI libraries; run `hvdtrain setup --force`"
        )


def _common_seed(everyone: Any, seed: int | None) -> int:
    seeds = everyone.allgather(seed)
    if len(set(seeds)) > 1:
        other = next(rank for rank, value in enumerate(seeds) if value != seeds[0])
        raise InputError(
            f"rank 0 has seed {seeds[0]} and rank {other} has {seeds[other]}; give init the same seed on "
            "every rank, and each still gets random numbers of its own"
        )
    return int(everyone.bcast(secrets.randbelow(_SEED_LIMIT) if seed is None else seed))


def _warn_of_lost_speed(place: World, hvd: Any, *, onednn_too_late: bool) -> None:
    from tensorflow.python.util import _pywrap_util_port

    if place.device == "/CPU:0" and onednn_too_late and not _pywrap_util_port.IsMklEnabled():
        notices.warn(
            "TensorFlow was imported without oneDNN, which makes training on a CPU much faster; "
            "start the script with `hvdtrain run`, or set TF_ENABLE_ONEDNN_OPTS=1"
        )
    if place.device != "/CPU:0" and place.size > 1 and not hvd.nccl_built():
        notices.warn("Horovod was built without NCCL, so gradients travel through host memory and MPI")
