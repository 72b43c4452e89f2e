"""Messages that a job prints once, not once a rank."""

import warnings

from hvdtrain.runtime import world

_given: set[str] = set()


def warn_once(message: str) -> None:
    """Warn on the chief, unless it has already. Not collective."""
    place = world.existing()
    if message not in _given and (place is None or place.is_chief):
        _given.add(message)
        # Without a source line to quote, the warning is one line.
        warnings.warn_explicit(message, UserWarning, "hvdtrain", 0, module="hvdtrain")


def say(message: str) -> None:
    """Print on the chief. Not collective."""
    if world.current().is_chief:
        print(message, flush=True)
