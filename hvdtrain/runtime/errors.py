"""The errors that reach users as one line, without a traceback, and the ways in which a job ends."""

import signal

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
RUN_AGAIN = 75


class Explained(Exception):
    """The message names the cause and the fix."""


class InputError(Explained, ValueError):
    """A file, argument or setting cannot be used. The message names the cause and the fix."""


class SetupError(Explained, RuntimeError):
    """This machine or job cannot run hvdtrain as it is."""


class TrainingError(Explained, RuntimeError):
    """Going on would give a wrong result."""


def one_line(error: BaseException) -> str:
    return f"hvdtrain: error: {error}"
