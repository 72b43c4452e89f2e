"""A checkpoint's record of vocabularies, idf weights and bin boundaries. Its weights fit no others."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from hvdtrain.backend import layer_settings, owners, plain_values
from hvdtrain.storage.checkpoint import Checkpoint

_KEY = "adapted"


class _Entry(NamedTuple):
    layer: str
    what: str
    value: np.ndarray


def group_of(name: str) -> str:
    """The key in a checkpoint's arrays, for the object that it holds under `name`."""
    return f"{_KEY}/{name}"


def _entries(thing: object) -> Iterator[_Entry]:
    for root in owners.layers_among(thing):
        for layer in layer_settings.layers_in(root):
            yield from (_Entry(layer.name, *item) for item in layer_settings.adapted(layer).items())


def capture(state: Mapping[str, object]) -> Checkpoint:
    """What a checkpoint is to hold for `state`, which is nothing if it has no such layers."""
    found = {name: entries for name, thing in state.items() if (entries := list(_entries(thing)))}
    meta = {name: [[entry.layer, entry.what] for entry in entries] for name, entries in found.items()}
    arrays = {group_of(name): [entry.value for entry in entries] for name, entries in found.items()}
    return Checkpoint({_KEY: meta} if found else {}, arrays)


def first_mismatch(saved: Checkpoint, name: str, thing: object) -> str | None:
    """Words for the first of these in `thing` that is not as saved under `name`."""
    listed = zip(saved.meta.get(_KEY, {}).get(name, []), saved.loaded(group_of(name)), strict=True)
    stored = [_Entry(layer, what, value) for (layer, what), value in listed]
    own = list(_entries(thing)) if stored else []
    if [entry.what for entry in stored] == [entry.what for entry in own]:
        pairs = list(zip(stored, own, strict=True))
    else:
        # The same weights may serve a model with more or less preprocessing. Then only names tell which is which.
        pairs = [(old, new) for old in stored for new in own if old[:2] == new[:2]]
    differing = (new for old, new in pairs if not plain_values.alike(old.value, new.value))
    return next((f"the {entry.what} of {entry.layer}" for entry in differing), None)
