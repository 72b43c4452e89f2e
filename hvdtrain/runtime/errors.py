"""The errors that reach users as one line, without a traceback."""


class InputError(ValueError):
    """A file, argument or setting cannot be used. The message names the cause and the fix."""


class SetupError(RuntimeError):
    """This machine or job cannot run hvdtrain as it is. The message names the cause and the fix."""
