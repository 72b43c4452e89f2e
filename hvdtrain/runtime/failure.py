"""Ending the whole job when one rank fails."""

import contextlib
import socket
import sys
import time
import traceback
from types import TracebackType
from typing import Any

from hvdtrain.runtime.errors import InputError, SetupError

_CHIEF_FIRST_SECONDS = 1.0


def one_line(error: BaseException) -> str:
    return f"hvdtrain: error: {error}"


def abort_on_error(comm: Any) -> None:
    """Make an uncaught error on this rank end every rank of `comm`, wherever they are."""

    def report_and_abort(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        try:
            if comm.Get_rank() != 0:
                # Most errors strike all ranks alike. If the chief has this one too, its report is enough.
                time.sleep(_CHIEF_FIRST_SECONDS)
            origin = f"rank {comm.Get_rank()} of {comm.Get_size()} on {socket.gethostname()}"
            if isinstance(error, InputError | SetupError):
                report = f"{one_line(error)} ({origin})\n"
            else:
                report = f"hvdtrain: {origin} failed:\n" + "".join(traceback.format_exception(kind, error, trace))
            with contextlib.suppress(OSError, ValueError):
                sys.stdout.flush()
            sys.stderr.write(report)
            sys.stderr.flush()
        finally:
            comm.Abort(130 if isinstance(error, KeyboardInterrupt) else 1)

    sys.excepthook = report_and_abort
