"""Which gallery images say nothing of how well a query was answered."""

import posixpath
import re
from collections.abc import Callable

import numpy as np

from hvdtrain import InputError
from hvdtrain.workloads.reid.lists import ImageList

# The identity and the camera in a file's name, and an example of such a name.
_NAMES = {
    "market1501": (re.compile(r"(\S+?)_c(\d+)s\d+_"), "0001_c1s1_001051_00.jpg"),
    "duke": (re.compile(r"(\S+?)_c(\d+)_"), "0005_c2_f0046985.jpg"),
}
_JUNK = "-1"


def excluder(name: str, queries: ImageList, gallery: ImageList) -> Callable[[int], np.ndarray]:
    """A function of a query's row, which returns booleans of shape (gallery,)."""
    if name == "diagonal":
        asked, offered = numbered(queries.paths, gallery.paths)
        return lambda query: offered == asked[query]
    shots = [_shots(name, listed) for listed in (queries, gallery)]
    junk = np.array([identity == _JUNK for identity, _ in shots[1]])
    asked, offered = numbered(*([f"{identity} {camera}" for identity, camera in part] for part in shots))
    return lambda query: junk | (offered == asked[query])


def numbered(one: list[str], other: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Both lists, with one number for each text."""
    numbers = {text: number for number, text in enumerate(one + other)}
    return np.array([numbers[text] for text in one]), np.array([numbers[text] for text in other])


def _shots(name: str, listed: ImageList) -> list[tuple[str, int]]:
    (pattern, example), shots = _NAMES[name], []
    for path, line in zip(listed.paths, listed.lines, strict=True):
        if not (found := pattern.match(posixpath.basename(path))):
            raise InputError(
                f"line {line} of {listed.source} has {path}, and --excluder {name} needs names like {example}; "
                "for images without cameras, give --excluder diagonal"
            )
        shots.append((found[1], int(found[2])))
    return shots
