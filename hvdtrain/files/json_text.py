"""Parsing JSON of limited nesting."""

import itertools
import json
from typing import Any

from hvdtrain.errors import InputError
from hvdtrain.files import limits, text
from hvdtrain.files.locations import Location

_PIECE = 2**20
# As signed bytes, a bracket that opens becomes 1, and one that closes -1.
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_OTHERS = bytes(set(range(256)) - set(b'[{]}"'))


@limits.within_memory
def read(path: Location, advice: str, limit: limits.Limit) -> Any:
    """The file's value. `advice` ends the error message if the file cannot be opened."""
    content = text.read(path, advice, limit)
    _require_shallow(content, path)
    try:
        return json.loads(content)
    except ValueError as error:
        raise InputError(f"{path} is not JSON ({error}); mend or replace it") from None


def parse(content: str | bytes, subject: object) -> Any:
    """Raises `limits.Exceeded`, which names `subject`, or for malformed JSON another `ValueError`."""
    content = content if isinstance(content, str) else content.decode("utf-8-sig")
    _require_shallow(content, subject)
    return json.loads(content)


def _require_shallow(content: str, subject: object) -> None:
    # Python's parser has no such setting: it recurses until the stack is full, at a depth that depends on the caller.
    if content.count("[") + content.count("{") <= limits.NESTING.most:
        return
    unescaped, depth, in_string = content.replace("\\\\", "").replace('\\"', ""), 0, 0
    for start in range(0, len(unescaped), _PIECE):
        parts = unescaped[start : start + _PIECE].encode("ascii", "ignore").translate(_STEPS, _OTHERS).split(b'"')
        depths = list(itertools.accumulate(memoryview(b"".join(parts[in_string::2])).cast("b"), initial=depth))
        limits.NESTING.require(max(depths), subject)
        depth, in_string = depths[-1], (in_string + len(parts) - 1) % 2
