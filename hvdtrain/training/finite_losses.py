"""Stopping a run whose loss is no longer a number."""

import math
from collections.abc import Mapping
from typing import Any

from hvdtrain.runtime import world
from hvdtrain.runtime.errors import TrainingError

ADVICE = "the checkpoints from before it are kept; lower the learning rate, or check the data"

# Reading a value makes the host wait for a GPU.
_STEPS_UNREAD_ON_GPU = 16


class FiniteLosses:
    """A step's losses are global, so all ranks raise after the same step without conferring."""

    def __init__(self) -> None:
        self._unread: list[tuple[int, str, Any]] = []
        self._every = 1 if world.current().device == "/CPU:0" else _STEPS_UNREAD_ON_GPU

    def add(self, step: int, values: Mapping[str, Any]) -> None:
        self._unread += [(step, name, value) for name, value in values.items() if name.endswith("loss")]

    def after(self, step: int) -> None:
        if step % self._every == 0:
            self.require()

    def require(self) -> None:
        unread, self._unread = self._unread, []
        for step, name, value in unread:
            if not math.isfinite(number := float(value)):
                raise TrainingError(f"{name} is {number} at step {step}; {ADVICE}")
