"""Writing a command's result to a path that the user chose."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from hvdtrain.errors import InputError
from hvdtrain.files import atomic, run_layout, working_copies
from hvdtrain.files.locations import Location
from hvdtrain.files.remote import RemotePath
from hvdtrain.files.scratch import Scratch


def require_apart(output: Location, inputs: Iterable[Location], flag: str) -> None:
    """Refuse, before any work is done, an output that would destroy an input or a part of a run."""
    if any(_is_same(path, output) for path in inputs):
        raise InputError(f"{output} is one of the command's other files; choose another {flag}")
    if run_layout.belongs_to_run(output):
        raise InputError(f"{output} belongs to a run; choose another {flag}")
    if output.exists() and not output.is_file():
        raise InputError(f"{output} is not a plain file; choose another {flag}")


def _is_same(one: Location, other: Location) -> bool:
    if isinstance(one, RemotePath) or isinstance(other, RemotePath):
        return one == other
    return one.samefile(other) if one.exists() and other.exists() else one.resolve() == other.resolve()


@contextlib.contextmanager
def writing(output: Location, flag: str) -> Iterator[Path]:
    """Yields a temporary path, which replaces `output` unless the block raises. `flag` is named in errors."""
    try:
        if isinstance(target := working_copies.find(output), RemotePath):
            with Scratch() as scratch:
                yield (partial := scratch.path / target.name)
                target.upload(partial)
        else:
            target.parent.mkdir(parents=True, exist_ok=True)
            with atomic.replacing(target.resolve()) as partial:
                yield partial
    except OSError as error:
        raise InputError(
            f"cannot write {output}: {error.strerror or error}; mend that, or choose another {flag}"
        ) from None
