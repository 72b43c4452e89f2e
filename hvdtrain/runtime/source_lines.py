"""Finding the line of the user's own source in a stack."""

import inspect
import sysconfig
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Protocol

_LIBRARIES = (*{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")}, str(Path(__file__).parents[1]))


class Frame(Protocol):
    @property
    def filename(self) -> str: ...

    @property
    def lineno(self) -> int | None: ...


def is_users(filename: str) -> bool:
    is_generated = filename.startswith("<frozen") or "__autograph_generated" in filename
    is_library = filename.startswith(_LIBRARIES) or "/site-packages/" in filename
    return bool(filename) and not (is_generated or is_library)


def of_function(function: Callable[..., object]) -> str | None:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code and is_users(code.co_filename) else None


def innermost(frames: Iterable[Frame] | None = None) -> str | None:
    """As in `train.py:12`. The frames go from the outermost to the innermost, and are by default the caller's."""
    own = [frame for frame in (traceback.extract_stack() if frames is None else frames) if is_users(frame.filename)]
    return f"{own[-1].filename}:{own[-1].lineno}" if own else None
