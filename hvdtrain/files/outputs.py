"""Writing a command's result to a path that the user chose."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from hvdtrain import InputError
from hvdtrain.files import atomic


def require_apart(output: Path, inputs: Iterable[Path], flag: str) -> None:
    """Refuse, before any work is done, an output that would destroy an input."""
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise InputError(f"{output} is one of the inputs; choose another {flag}")
    if output.exists() and not output.is_file():
        raise InputError(f"{output} is not a plain file; choose another {flag}")


@contextlib.contextmanager
def writing(output: Path, flag: str) -> Iterator[Path]:
    """Yields a path to write. `output` stays as it was unless the block ends well."""
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with atomic.replacing(output.resolve()) as partial:
            yield partial
    except OSError as error:
        raise InputError(
            f"cannot write {output}: {error.strerror or error}; mend that, or choose another {flag}"
        ) from None
