"""Stages: the successive calls of `fit` or `Loop` that one script makes on one run folder, as in fine-tuning."""

import weakref
from collections.abc import Sequence
from dataclasses import dataclass

import keras

from hvdtrain.files.locations import Location


@dataclass(frozen=True)
class Stage:
    number: int = 0
    steps_before: int = 0  # taken by the earlier stages


class Stages:
    """Remembers the calls that have completed, to tell the next stage from a repeat of the first."""

    def __init__(self) -> None:
        self._next: dict[Location, tuple[Stage, list[weakref.ref[keras.Variable]]]] = {}

    def find(self, folder: Location, variables: Sequence[keras.Variable]) -> Stage:
        """A call is the next stage if it trains any variable that the last completed call trained."""
        stage, trained = self._next.get(folder.resolve(), (Stage(), []))
        return stage if {id(ref()) for ref in trained} & set(map(id, variables)) else Stage()

    def any_completed(self, folder: Location) -> bool:
        return folder.resolve() in self._next

    def complete(self, folder: Location, stage: Stage, step: int, variables: Sequence[keras.Variable]) -> None:
        self._next[folder.resolve()] = Stage(stage.number + 1, step), [weakref.ref(v) for v in variables]
