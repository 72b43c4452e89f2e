"""Horovod's timeline, which rank 0 writes. Neither call is collective."""

import os
from pathlib import Path

from hvdtrain.compat import job
from hvdtrain.errors import InputError


def start_timeline(file_path: str | os.PathLike[str], mark_cycles: bool = False) -> None:
    """Record every exchange of tensors in a JSON file for a trace viewer, such as Perfetto, in place of its content.

    With `mark_cycles`, each cycle of Horovod's thread is marked too.
    """
    library, path = job.running_library(), Path(file_path)
    if job.rank() == 0:
        try:
            # Horovod would only log that it cannot open the file.
            path.open("a").close()
        except OSError as error:
            raise InputError(f"cannot write the timeline to {path}: {error.strerror}; choose another file") from None
    library.start_timeline(str(path), mark_cycles)


def stop_timeline() -> None:
    """Close the file of `start_timeline`, if there is one."""
    job.running_library().stop_timeline()
