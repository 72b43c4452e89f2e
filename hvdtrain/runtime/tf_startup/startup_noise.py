"""Keeping TensorFlow's start-up messages out of the output, where every rank would repeat them."""

import contextlib
import os
import re
import sys
import tempfile
from collections.abc import Iterator

from hvdtrain.runtime import environment

_STARTUP_MESSAGE = re.compile(
    rb"^(WARNING: All log messages before absl.*|I\d{4} .*\.cc:\d+\] .*|To enable the following instructions.*"
    # What a CPU without AVX-512 brings, at the first use of a type that oneDNN lacks.
    rb"|E\d{4} .*oneDNN supports \w+ only on platforms with .*"
    # What the CUDA build says if it finds no driver or no GPU. Any other failure is a real one.
    rb"|E\d{4} .*failed call to cuInit.*(\(303\)|NO_DEVICE).*"
    rb"(\n=== Source Location Trace.*\n.*/cuda_status\.cc.*\n?)?)\n",
    re.MULTILINE,
)


def removed(output: bytes) -> bytes:
    """TensorFlow's C++ writes these messages before its logging is configured, so no setting turns them off."""
    return output if environment.wants_startup_log() else _STARTUP_MESSAGE.sub(b"", output)


@contextlib.contextmanager
def filtered(*, show: bool) -> Iterator[None]:
    """Capture standard error. If `show`, or after an error, print it without TensorFlow's start-up messages."""
    if environment.wants_startup_log():
        yield
        return
    sys.stderr.flush()
    original = os.dup(2)
    with tempfile.TemporaryFile() as captured:
        os.dup2(captured.fileno(), 2)
        try:
            yield
        except BaseException:
            show = True
            raise
        finally:
            sys.stderr.flush()
            os.dup2(original, 2)
            os.close(original)
            captured.seek(0)
            if show:
                os.write(2, removed(captured.read()))
