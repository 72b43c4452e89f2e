"""Messages that a job prints once, not once a rank."""

import contextlib
import functools
import warnings
import weakref
from collections.abc import Callable

from hvdtrain.runtime import world
from hvdtrain.runtime.scoped import assigned

# What a filter of warnings gives as the module.
_ORIGIN = "hvdtrain"


def _is_chief() -> bool:
    return (job := world.existing()) is None or job.is_chief


def warn(message: str) -> None:
    """Warn on the chief. Not collective."""
    if _is_chief() and not is_muted():
        warn_here(message)


def warn_here(message: str) -> None:
    """Warn on this rank, about something that the chief cannot know."""
    with assigned(warnings, formatwarning=functools.partial(_formatted, warnings.formatwarning)):
        warnings.warn_explicit(message, UserWarning, _ORIGIN, 0, module=_ORIGIN)


def _formatted(usual: Callable[..., str], message: object, category: type, filename: str, *more: object) -> str:
    """Another thread may warn meanwhile, and keeps the usual form."""
    return f"hvdtrain: warning: {message}\n" if filename == _ORIGIN else usual(message, category, filename, *more)


def say(message: str) -> None:
    """Print on the chief. Not collective."""
    if _is_chief():
        print(message, flush=True)


class _Warned:
    """The warnings that this process has given, by the object that each is about."""

    def __init__(self) -> None:
        self._messages: weakref.WeakKeyDictionary[object, set[str]] = weakref.WeakKeyDictionary()
        self._muted = False

    def warn_once(self, message: str, about: object = None, kind: str | None = None) -> None:
        """Warn, unless this message, or one of this `kind`, was already given about the same object. Not collective."""
        given = self._messages.setdefault(self if about is None else about, set())
        if (kind or message) not in given and not self._muted:
            given.add(kind or message)
            warn(message)

    def muted(self) -> contextlib.AbstractContextManager[None]:
        """Give no warning in the block, for a trial whose faults the real run would report."""
        return assigned(self, _muted=True)

    def is_muted(self) -> bool:
        return self._muted

    def forget(self) -> None:
        """Give each warning again, as a new process would."""
        self._messages.clear()


_warned = _Warned()
warn_once = _warned.warn_once
muted = _warned.muted
is_muted = _warned.is_muted
forget = _warned.forget
