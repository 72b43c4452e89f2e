"""Giving TensorFlow this rank's GPU, or its share of the cores."""

import contextlib
import os
import re
from pathlib import Path
from typing import Any

import psutil
import tensorflow as tf

from hvdtrain.runtime import control, environment, placement, world
from hvdtrain.runtime.errors import SetupError


def claim(node: Any) -> str:
    """Take this rank's devices, and return the name of the one it computes on.

    Every rank of the communicator `node`, which spans one machine, must call.
    """
    gpus = tf.config.get_visible_devices("GPU")
    seats = node.allgather(placement.Seat(placement.allowed_cores(), len(gpus), placement.cpu_quota()))
    share = placement.place(node.Get_rank(), seats)
    tf.config.set_soft_device_placement(True)
    if len(seats) > 1 or share.threads < len(share.cores):
        _take_cores(share)
    if share.gpu is None:
        return "/CPU:0"
    _take_gpu(gpus[share.gpu], alone=len(gpus) == 1)
    return "/GPU:0"


def round_alike() -> bool:
    """Whether the same arithmetic gives the same bits on every rank. Every rank must call."""
    flags = re.search(r"^(?:flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    threads = tf.config.threading.get_intra_op_parallelism_threads()
    kinds = control.collect("a comparison of devices", (world.current().device, flags and flags.group(), threads))
    # A GPU adds the slices of a sparse gradient in no fixed order.
    return len(set(kinds)) == 1 and world.current().device == "/CPU:0"


def _take_gpu(gpu: Any, *, alone: bool) -> None:
    try:
        tf.config.set_visible_devices(gpu, "GPU")
        if not tf.config.get_logical_device_configuration(gpu):
            tf.config.experimental.set_memory_growth(gpu, True)
    except RuntimeError:
        if not alone:
            raise SetupError(
                "TensorFlow has already taken every GPU; call hvdtrain.init() before making a tensor or a model"
            ) from None


def _take_cores(share: placement.Placement) -> None:
    threading = tf.config.threading
    chosen = threading.get_intra_op_parallelism_threads() or environment.sets_threads("INTRA")
    if chosen:
        return
    # The pools cannot be resized once TensorFlow has run an operation. Pinning still keeps ranks apart.
    with contextlib.suppress(RuntimeError):
        threading.set_intra_op_parallelism_threads(share.threads)
        if not (threading.get_inter_op_parallelism_threads() or environment.sets_threads("INTER")):
            threading.set_inter_op_parallelism_threads(share.threads)
    if hasattr(os, "sched_setaffinity"):
        for thread in psutil.Process().threads():
            with contextlib.suppress(OSError):
                os.sched_setaffinity(thread.id, share.cores)
