"""Reading a text file: UTF-8, unless a byte-order mark says UTF-16."""

import codecs
import io

import webencodings

from hvdtrain.errors import InputError
from hvdtrain.files import limits
from hvdtrain.files.locations import Location

_END_OF_FILE = "\x1a"  # Ctrl-Z, which some Windows tools append


@limits.within_memory
def read(path: Location, advice: str, limit: limits.Limit = limits.SETTINGS) -> str:
    """The file's text. `advice` ends the error message if the file cannot be opened."""
    try:
        content = limits.read_bytes(path, limit)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}; {advice}") from None
    decoded: str = webencodings.decode(content, "utf-8", errors=__name__)[0]
    return decoded.rstrip(_END_OF_FILE)


@limits.within_memory
def lines(path: Location, advice: str, table: limits.Table) -> dict[int, str]:
    """The lines that are not blank, stripped, by their number. Any of the three line endings ends a line."""
    content = io.IncrementalNewlineDecoder(None, translate=True).decode(read(path, advice, table.size), final=True)
    table.lines.require(content.count("\n") + (not content.endswith("\n")), path)
    found = {number: line for number, raw in enumerate(content.split("\n"), 1) if (line := raw.strip())}
    if longest := max(found, key=lambda number: len(found[number]), default=None):
        table.line_length.require(len(found[longest]), f"line {longest} of {path}")
    return found


def _on_invalid_bytes(error: UnicodeError) -> tuple[str | bytes, int]:
    # Escaping keeps the bytes of a Latin-1 name, so the name still matches its file. UTF-16 cannot be escaped.
    assert isinstance(error, UnicodeDecodeError)
    return codecs.lookup_error("surrogateescape" if error.encoding == "utf-8" else "replace")(error)


codecs.register_error(__name__, _on_invalid_bytes)
