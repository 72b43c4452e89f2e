"""Finding the line of the user's own source in a stack."""

import inspect
import re
import sysconfig
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Protocol

_PYTHON, _HVDTRAIN = sysconfig.get_path("stdlib"), f"{Path(__file__).parents[1]}/"
_INSTALLED = re.compile(r"/(?:site|dist)-packages/([^/]+)")
_FRAMEWORKS = ("keras", "tensorflow", "horovod")


class Frame(Protocol):
    @property
    def filename(self) -> str: ...

    @property
    def lineno(self) -> int | None: ...


def is_users(filename: str) -> bool:
    is_generated = filename.startswith("<frozen") or "__autograph_generated" in filename
    # The user's model may be an installed package too.
    package = _INSTALLED.search(filename)
    is_library = package.group(1) in _FRAMEWORKS if package else filename.startswith(_PYTHON)
    return bool(filename) and not (is_generated or is_library or filename.startswith(_HVDTRAIN))


def of_function(function: Callable[..., object]) -> str | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code and is_users(code.co_filename) else None


def innermost(frames: Iterable[Frame] | None = None) -> str | None:
    """As in `train.py:12`. The frames go from the outermost to the innermost, and are by default the caller's."""
    own = [frame for frame in (traceback.extract_stack() if frames is None else frames) if is_users(frame.filename)]
    return f"{own[-1].filename}:{own[-1].lineno}" if own else None
