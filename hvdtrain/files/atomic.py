"""Writing a file so that it is either whole or as it was."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

_PARTIAL = ".partial-"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a path to write, with the same suffix, which takes the place of `path` once it is on disk."""
    partial = path.with_name(f"{_PARTIAL}{path.name}")
    try:
        yield partial
        sync(partial)
        partial.replace(path)
        # Some file systems cannot sync a folder.
        with contextlib.suppress(OSError):
            sync(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def sweep(folder: Path) -> None:
    """Delete what a process left half written when it was killed."""
    for partial in folder.glob(f"{_PARTIAL}*"):
        partial.unlink(missing_ok=True)
