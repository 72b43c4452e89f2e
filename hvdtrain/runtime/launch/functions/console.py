"""Showing a job's output as it comes, through the caller's `sys.stdout` and `sys.stderr`.

A notebook shows what is written to those objects in the cell, unlike what a child process writes to its descriptors.
"""

import codecs
import contextlib
import os
import select
import shutil
import subprocess
import sys
import termios
import tty
from typing import TextIO

_TICK_SECONDS = 0.05
_KEPT = 2**16
_NOTEBOOK_SIZE = 24, 100


class _Stream:
    """A pipe or a pseudo-terminal, whose content goes to `target`."""

    def __init__(self, target: TextIO | None, size: tuple[int, int] | None = None) -> None:
        self._target, self._decoder = target, codecs.getincrementaldecoder("utf-8")("replace")
        self.reader, self.writer = os.openpty() if size else os.pipe()
        self.latest = ""
        if size:
            tty.setraw(self.writer)
            termios.tcsetwinsize(self.writer, size)

    def copy(self) -> None:
        text = self._decoder.decode(os.read(self.reader, _KEPT))
        self.latest = (self.latest + text)[-_KEPT:]
        # The job goes on if nobody reads its output any more.
        with contextlib.suppress(OSError, ValueError):
            if self._target:
                encoding = getattr(self._target, "encoding", None) or "utf-8"
                self._target.write(text.encode(encoding, "replace").decode(encoding))
                self._target.flush()

    def close(self) -> None:
        os.close(self.reader)
        os.close(self.writer)


class Console:
    """
    Attributes:
        output: If a person is watching, this is a pseudo-terminal, on which the chief draws a bar and not lines.
    """

    def __init__(self) -> None:
        self.output, self.errors = _Stream(sys.stdout, _size_of_screen()), _Stream(sys.stderr)

    def show_until_exit(self, process: subprocess.Popen[bytes]) -> int:
        """The exit status of `process`, which writes to the two streams."""
        streams, waiting = {stream.reader: stream for stream in (self.output, self.errors)}, select.poll()
        for reader in streams:
            waiting.register(reader, select.POLLIN)
        while True:
            status = process.poll()
            ready = waiting.poll(1000 * _TICK_SECONDS)
            for reader, _ in ready:
                streams[reader].copy()
            if status is not None and not ready:
                return status

    def close(self) -> None:
        self.output.close()
        self.errors.close()


def _size_of_screen() -> tuple[int, int] | None:
    """The rows and columns, or None if the output goes to a file or a pipe."""
    if any(kind.__module__.startswith("ipykernel.") for kind in type(sys.stdout).__mro__):
        return _NOTEBOOK_SIZE
    with contextlib.suppress(AttributeError, OSError, ValueError):
        if sys.stdout.isatty():
            columns, rows = shutil.get_terminal_size()
            return rows, columns
    return None
