"""Comparing a step that was split over the ranks with the same step taken whole."""

import enum
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

# A gradient that is far smaller than the largest may be all rounding, like that of a bias before batch norm.
_SMALLEST_GRADIENT = 1e-2
# The same holds for a change that is far smaller than its variable.
SMALLEST_CHANGE = 1e-2


class Kind(enum.Enum):
    """In the order in which a message names them."""

    VARIABLE = "the change to {}"
    GRADIENT = "the gradient of {}"
    LOG = "the logged {!r}"


@dataclass(frozen=True)
class Key:
    """The name is no part of it, since ranks may have numbered their layers differently."""

    kind: Kind
    name: str = field(compare=False)
    place: Hashable


class Value(NamedTuple):
    vector: np.ndarray
    floor: float = 0.0  # a difference is relative to the norm of the vector, or to this if it is larger


Results: TypeAlias = Mapping[Key, Value]


def total(parts: Sequence[Results]) -> dict[Key, Value]:
    """The sum of the ranks' gradients."""
    sums: dict[Key, Value] = {}
    for part in parts:
        for key, value in part.items():
            sums[key] = Value(value.vector + (sums[key].vector if key in sums else 0))
    return sums


def between(whole: Results, other: Results, *, may_overflow: bool = False) -> dict[Key, float]:
    """How far each of `other` is from `whole`, relatively. What is absent counts as zero."""
    norms = [_norm(value.vector) for key, value in whole.items() if key.kind is Kind.GRADIENT]
    gradient_floor = _SMALLEST_GRADIENT * max(filter(math.isfinite, norms), default=0.0)
    sizes = {}
    for key in {**whole, **other}:
        one, two = (results.get(key, Value(np.zeros(()))) for results in (whole, other))
        floor = gradient_floor if key.kind is Kind.GRADIENT else max(one.floor, two.floor)
        if not math.isfinite(size := _norm(one.vector)):
            continue
        if math.isfinite(distance := _norm(two.vector - one.vector)):
            sizes[key] = distance and distance / (max(size, floor) or distance)
        elif not may_overflow:
            sizes[key] = math.inf
    return sizes


def _norm(vector: np.ndarray) -> float:
    return float(np.linalg.norm(vector))


def describe(found: Mapping[Key, float]) -> str:
    """The largest difference of each kind."""
    phrases = []
    for kind in Kind:
        if keys := [key for key in found if key.kind is kind]:
            worst = max(keys, key=found.__getitem__)
            amount = f"differs by {100 * found[worst]:.3g}%" if math.isfinite(found[worst]) else "is not finite"
            more = f" (with {len(keys) - 1} more)" if keys[1:] else ""
            phrases.append(f"{kind.value.format(worst.name)} {amount}{more}")
    return ", and ".join(phrases)
