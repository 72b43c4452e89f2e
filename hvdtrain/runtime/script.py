"""What kind of script this rank runs, and whether it is working by itself just now."""

import contextlib
import enum
import os
import threading
from collections.abc import Iterator

from hvdtrain.runtime import control, world
from hvdtrain.runtime.scoped import assigned
from hvdtrain.runtime.watch import arrivals, guard


class Kind(enum.Enum):
    UNCHANGED = "`hvdtrain run` has joined for it. It knows of no rank, so all ranks make the same calls."
    OURS = "It has called `init`, so it may make a call on one rank only."
    HOROVODS = "It distributes its training by itself, or has not joined."


class _Script:
    def __init__(self) -> None:
        self._kind, self._process, self._is_alone = Kind.HOROVODS, os.getpid(), False

    def set_kind(self, kind: Kind) -> None:
        self._kind, self._process = kind, os.getpid()

    def kind(self) -> Kind:
        return self._kind

    def is_unchanged(self) -> bool:
        return self._kind is Kind.UNCHANGED

    def trains_together(self) -> bool:
        """Whether training that begins now is to be that of all ranks."""
        is_alone = self._is_alone or control.is_inside_on_chief() or os.getpid() != self._process
        return self._kind is not Kind.HOROVODS and not is_alone

    def is_unchanged_thread(self) -> bool:
        """Whether this thread runs an unchanged script. What loaders do on other threads differs by rank."""
        return self.is_unchanged() and threading.current_thread() is threading.main_thread()

    def is_in_lockstep(self) -> bool:
        """Whether every rank makes the call that this one is making."""
        return self.is_unchanged_thread() and self.trains_together()

    def alone(self) -> contextlib.AbstractContextManager[None]:
        """Surround work that the other ranks know nothing of."""
        return assigned(self, _is_alone=True)


# A process runs one script.
_script = _Script()
set_kind = _script.set_kind
kind = _script.kind
is_unchanged = _script.is_unchanged
is_unchanged_thread = _script.is_unchanged_thread
trains_together = _script.trains_together
is_in_lockstep = _script.is_in_lockstep
alone = _script.alone


@contextlib.contextmanager
def apart() -> Iterator[None]:
    """In this block each rank works by itself, as for one member of an ensemble or one trial of a search.

    Keras's methods and optimizers are Keras's own, and nothing is exchanged. A call that needs every rank, such as
    `hvdtrain.fit`, is refused. Not collective, and however long the block takes, no wait for it counts as a stall.

    Example:

        world = hvdtrain.init()
        with hvdtrain.apart():
            build(learning_rate=10.0 ** -(2 + world.rank)).fit(x, y)
    """
    world.current()
    guard.expect_work_apart()
    with control.chief_alone(), arrivals.chiefs_work():
        yield
