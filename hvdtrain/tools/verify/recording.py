"""What the ranks of a run leave in its folder for the command to compare."""

import enum
import itertools
import pickle
from collections.abc import Hashable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hvdtrain.errors import InputError


@dataclass(frozen=True)
class Task:
    """One run of the script.

    Attributes:
        folder: For the recording, and for what the script would write elsewhere.
        steps: The run ends when an optimizer has made this many updates.
        reference: The folder of the run whose gradients this one applies in place of its own.
        nudged: Whether the run is made to round differently, to see what that does to the gradients.
    """

    folder: Path
    ranks: int
    steps: int
    reference: Path | None = None
    nudged: bool = False


class Value(NamedTuple):
    """A variable or its gradient."""

    name: str
    shape: tuple[int, ...]
    sketch: np.ndarray


class Role(enum.Enum):
    INPUT = enum.auto()  # of a model, or of one of our steps
    OUTPUT = enum.auto()  # of a model, or of a layer of the user's
    RANDOM = enum.auto()  # the output of a layer that has a seed
    OWN_GRADIENTS = enum.auto()  # one row with the norm of each gradient that a tape has returned


class TensorRecord(NamedTuple):
    """A tensor seen in a pass through a model. Each of `rows` is a sketch of one row, followed by that row's norm."""

    key: tuple[Hashable, ...]  # the same for this tensor in every run
    layer: str
    role: Role
    rows: np.ndarray


Values = dict[Any, Value]


@dataclass
class Update:
    """One call of an optimizer on one rank. The keys of each `Values` are the same in every run."""

    step: int  # of this optimizer, from 1
    rate: float
    may_overflow: bool  # whether the loss is scaled
    types: set[str]  # the dtypes that the step computes or communicates in
    weights: Values  # before the update
    state: Values  # what layers change by themselves, after the forward pass
    gradients: Values
    squares: Values  # the squared slices of sparse gradients, if the optimizer uses them
    tensor_records: list[TensorRecord]
    in_our_step: bool  # whether `fit` or a `Loop` has shared the step among the ranks
    local_batch_norm: str | None  # a layer that takes the statistics of the rank's own rows
    idle: list[str]  # the optimizers that exist, and have made no update so far
    updated: Values = field(default_factory=dict)

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(value.sketch).all() for value in self.gradients.values())


class Ending(NamedTuple):
    joined: bool  # whether the script called `init`
    error: str | None = None


def write(path: Path, value: object) -> None:
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            pickle.dump(value, file, pickle.HIGHEST_PROTOCOL)
    except OSError as error:
        raise InputError(f"cannot write {path} ({error.strerror}); set TMPDIR to a folder with more room") from None
    partial.replace(path)


def read(path: Path) -> Any:
    """The pickled value, or None if there is no such file."""
    if not path.exists():
        return None
    with path.open("rb") as file:
        return pickle.load(file)


def update_file(folder: Path, rank: int, index: int) -> Path:
    return folder / f"update-{index}-rank-{rank}"


def gradients_file(folder: Path, index: int) -> Path:
    return folder / f"gradients-{index}"


def ending_file(folder: Path, rank: int) -> Path:
    return folder / f"ending-rank-{rank}"


def updates(task: Task) -> list[list[Update]]:
    """Each rank's updates, in order."""

    def of(rank: int) -> list[Update]:
        files = (update_file(task.folder, rank, index) for index in itertools.count())
        return list(map(read, itertools.takewhile(Path.exists, files)))

    return [of(rank) for rank in range(task.ranks)]
