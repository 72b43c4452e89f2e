"""Asking NVIDIA's driver, without TensorFlow, which GPUs this process may use."""

import ctypes
import uuid
from collections.abc import Sequence

from hvdtrain.runtime import environment


def visible() -> list[str]:
    """Their UUIDs, in the order of CUDA's numbers. Empty if there is no driver."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count = ctypes.c_int()
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    found = []
    for number in range(count.value):
        device, identity = ctypes.c_int(), ctypes.create_string_buffer(16)
        # The first version gives all MIG instances of a card the same answer.
        if driver.cuDeviceGet(ctypes.byref(device), number) or driver.cuDeviceGetUuid_v2(identity, device):
            return []
        found.append(f"GPU-{uuid.UUID(bytes=identity.raw)}")
    return found


def names(count: int, uuids: Sequence[str], listed: Sequence[str] | None = None) -> tuple[str, ...]:
    """Names that tell the `count` GPUs of this process from other GPUs of the machine.

    Numbers alone would not do: under Slurm's cgroups, every task may know its own GPU as 0.
    """
    listed = environment.listed_gpus() if listed is None else listed
    known = next((given for given in (uuids, listed) if len(given) >= count), range(count))
    return tuple(map(str, known[:count]))
