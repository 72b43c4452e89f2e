"""Measuring how far one recording is from another."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hvdtrain.tools.verify.recording import Update, Value, Values

# The tolerance follows the least precise dtype that a step computes or communicates in.
_TOLERANCES = {"bfloat16": 5e-2, "float16": 1e-2}
_TOLERANCE = 1e-4
# Both runs apply the same gradients, so their weights must be almost equal.
_WEIGHT_TOLERANCE = 1e-5
_RATE_TOLERANCE = 1e-6
# A gradient that is mathematically zero holds only rounding errors. So differences are divided by at least this
# share of the largest norm.
_FLOOR = 1e-2
# If a run that only rounds differently changes a gradient by this share of itself, it holds nothing else.
_ALL_ROUNDING = 0.1

WEIGHTS, GRADIENTS, STATE, SQUARES, UPDATED = "weights", "gradients", "state", "squares", "updated"
RATE, VARIABLES, STEPS = "rate", "variables", "steps"


class Difference(NamedTuple):
    size: float  # the norm of the difference, relative to the reference's norm
    part: str  # one of the names above
    variable: str
    position: int  # of the update, among those of all optimizers
    step: int


def tolerance_of(updates: Iterable[Update]) -> float:
    return max((_TOLERANCES.get(name, _TOLERANCE) for update in updates for name in update.types), default=_TOLERANCE)


def _length(value: Value) -> float:
    return float(np.linalg.norm(value.sketch))


def _floor(values: Values) -> float:
    return _FLOOR * max(filter(math.isfinite, map(_length, values.values())), default=0.0)


def between(reference: Values, other: Values) -> Iterator[tuple[float, str]]:
    """The relative difference and the name of each variable that both recordings have."""
    floor = _floor(reference)
    for key, value in reference.items():
        if key in other and other[key].shape == value.shape:
            if np.array_equal(value.sketch, other[key].sketch, equal_nan=True):
                yield 0.0, value.name
            else:
                with np.errstate(all="ignore"):
                    size = np.linalg.norm(other[key].sketch - value.sketch) / max(_length(value), floor)
                yield float(np.nan_to_num(size, nan=math.inf, posinf=math.inf)), value.name


def only_rounding(reference: Sequence[Update], nudged: Sequence[Update], many: Sequence[Update]) -> set[str]:
    """The variables whose gradients are mathematically zero, like a bias before batch norm.

    Those are negligible in every run and at every step, and the `nudged` run gives them other values altogether.
    """
    unsteady, large = set[str](), set[str]()
    for one, other, of_ranks in zip(reference, nudged, many, strict=False):
        floor = _floor(one.gradients)
        for key, value in one.gradients.items() if are_comparable(one, [other, of_ranks]) else ():
            values = [update.gradients.get(key) for update in (one, other, of_ranks)]
            if not all(found and _length(found) < floor for found in values):
                large.add(value.name)
            elif np.linalg.norm(other.gradients[key].sketch - value.sketch) > _ALL_ROUNDING * _length(value):
                unsteady.add(value.name)
    return unsteady - large


def are_comparable(reference: Update, others: Sequence[Update]) -> bool:
    """Under loss scaling an overflow is normal, and may happen in only one of the runs."""
    return reference.is_finite and (not reference.may_overflow or all(other.is_finite for other in others))


def every(reference: Sequence[Update], ranks: Sequence[Sequence[Update]]) -> Iterator[Difference]:
    """All differences, in the order in which training would meet them."""
    for index, (one, *many) in enumerate(zip(reference, *ranks, strict=False)):
        for size, part, variable in _in_update(one, many):
            yield Difference(size, part, variable, index, one.step)
    if any(len(updates) != len(reference) for updates in ranks):
        index = min(map(len, [reference, *ranks]))
        update = max([reference, *ranks], key=len)[index]
        yield Difference(math.inf, STEPS, update.gradients[0].name, index, update.step)


def _in_update(one: Update, many: list[Update]) -> Iterator[tuple[float, str, str]]:
    for other in many:
        for key in range(max(len(one.gradients), len(other.gradients))):
            pair = [update.gradients.get(key) for update in (one, other)]
            if not (pair[0] and pair[1] and pair[0].shape == pair[1].shape):
                yield math.inf, VARIABLES, next(filter(None, pair)).name
    for part in (WEIGHTS, GRADIENTS, SQUARES, STATE, UPDATED):
        if part in (GRADIENTS, SQUARES) and not are_comparable(one, many):
            continue
        for sizes in zip(*(between(getattr(one, part), getattr(other, part)) for other in many), strict=False):
            yield max(sizes)[0], part, sizes[0][1]
    if (rate := other_rate(one, many)) is not None:
        yield abs(rate - one.rate) / (abs(one.rate) or abs(rate)), RATE, one.gradients[0].name


def other_rate(one: Update, many: Sequence[Update]) -> float | None:
    """A learning rate of `many` that is not that of `one`."""
    return next((u.rate for u in many if not math.isclose(u.rate, one.rate, rel_tol=_RATE_TOLERANCE)), None)


def first(differences: Iterable[Difference], tolerance: float) -> Difference | None:
    """The first difference over its limit. `tolerance` is the limit for gradients and layer state."""
    limits = {WEIGHTS: _WEIGHT_TOLERANCE, UPDATED: _WEIGHT_TOLERANCE, RATE: 0.0, STEPS: 0.0, VARIABLES: 0.0}
    return next((found for found in differences if found.size > limits.get(found.part, tolerance)), None)


def largest(differences: Iterable[Difference], *parts: str) -> float:
    return max((found.size for found in differences if found.part in parts), default=0.0)
