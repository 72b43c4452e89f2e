"""Saving figures."""

import contextlib
from collections.abc import Iterator

import matplotlib
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from hvdtrain.errors import InputError
from hvdtrain.files import outputs
from hvdtrain.files.locations import Location


def require_format(output: Location) -> None:
    if output.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise InputError(f"{output} does not name a picture format; end it in .png, .svg or .pdf")


@contextlib.contextmanager
def drawing(output: Location, flag: str) -> Iterator[Figure]:
    """Yields an empty figure, which is saved when the block ends."""
    require_format(output)
    # Labels hold the user's file names, in which Matplotlib would take $...$ for a formula.
    with matplotlib.rc_context({"text.parse_math": False, "axes.formatter.use_mathtext": False}):
        yield (figure := Figure(layout="constrained"))
        with outputs.writing(output, flag) as partial:
            figure.savefig(partial, format=output.suffix[1:].lower(), dpi=120)
