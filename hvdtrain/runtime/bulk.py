"""Sending large buffers from one rank to another, from any thread, while training goes on."""

from __future__ import annotations

import itertools
import time
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from mpi4py import MPI

# MPI promises so many tags.
_TAGS = 2**15
_POLL_SECONDS = 0.001


class _Channel:
    comm: MPI.Intracomm

    def __init__(self) -> None:
        self.serials = itertools.count()

    def connect(self, comm: MPI.Intracomm) -> None:
        self.comm = comm.Dup()


_channel = _Channel()
connect = _channel.connect


class Transfer:
    """Messages that belong together. Every rank must make each transfer, on the training thread.

    The messages of one sender arrive in order. Each is an array of bytes, and must be under 2 GiB.
    """

    def __init__(self) -> None:
        self._tag = next(_channel.serials) % _TAGS
        self._sending: list[MPI.Request] = []

    def send(self, message: np.ndarray, receiver: int) -> None:
        """Return at once. `message` must not change until `finish` has returned."""
        self._sending.append(_channel.comm.Isend(message, receiver, self._tag))

    def receive(self, sender: int, length: int) -> np.ndarray:
        message = np.empty(length, np.uint8)
        _wait(_channel.comm.Irecv(message, sender, self._tag))
        return message

    def finish(self) -> None:
        """Wait until this rank's messages have left."""
        while self._sending:
            _wait(self._sending.pop())


def _wait(request: MPI.Request) -> None:
    # MPI's own wait would spin on a core that training needs.
    while not request.Test():
        time.sleep(_POLL_SECONDS)
