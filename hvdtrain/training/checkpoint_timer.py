"""Deciding, the same on all ranks, after which steps to checkpoint."""

import time

from hvdtrain.runtime import control

_INTERVAL_SECONDS = 600.0
_CHECK_SECONDS = 10.0


class CheckpointTimer:
    """Every `every` steps, or else by the chief's clock, which the ranks consult only now and then."""

    def __init__(self, every: int | None, step: int) -> None:
        self._every = every
        self._saved_at = self._checked_at = time.monotonic()
        self._checked_step, self._next_check = step, step + 1

    def is_due(self, step: int) -> bool:
        """Every rank must call, after every step."""
        if self._every is not None:
            return step % self._every == 0
        if step < self._next_check:
            return False
        now, taken = time.monotonic(), step - self._checked_step
        in_time = int(taken * _CHECK_SECONDS / max(now - self._checked_at, 1e-6))
        decision = now - self._saved_at >= _INTERVAL_SECONDS, max(1, min(in_time, 10 * taken))
        due, steps = control.share("the checkpoint timer", decision)
        self._checked_at, self._checked_step, self._next_check = now, step, step + steps
        if due:
            self._saved_at = now
        return due
