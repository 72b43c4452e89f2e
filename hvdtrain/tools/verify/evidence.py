"""What the rows that went through the model say about a difference.

Ranks may split a batch in any order, and micro-batches run a row twice. So rows are compared as sets.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from hvdtrain.tools.verify.recording import Role, Sighting, Update

_MOST_ROWS = 256
# Rows are far apart unless they are the same, and a row's sketch is a rough one.
_SLACK = 10
_BATCH_NORM_TOLERANCE = 1e-5


def _by_tensor(update: Update) -> dict[Any, Sighting]:
    """All calls of a layer as one, which stands where the last did."""
    calls: dict[Any, list[Sighting]] = {}
    for sighting in update.sightings:
        calls[sighting.key] = [*calls.pop(sighting.key, []), sighting]
    return {key: same[0]._replace(rows=np.concatenate([s.rows for s in same])) for key, same in calls.items()}


def _inputs(update: Update) -> list[Sighting]:
    return [sighting for sighting in update.sightings if sighting.role is Role.INPUT]


def _distances(rows: np.ndarray, among: np.ndarray) -> np.ndarray:
    """From the first of `rows` to each of `among`, relative to the usual length of those."""
    length = float(np.mean(among[:, -1])) or 1.0
    return np.array([np.abs(among - row).max(1) for row in rows[:_MOST_ROWS]]).reshape(-1, len(among)) / length


def _are_among(rows: np.ndarray, among: np.ndarray, tolerance: float) -> bool:
    return bool((_distances(rows, among).min(1) <= _SLACK * tolerance).all()) if len(among) else not len(rows)


def repeated_input(ranks: Sequence[Sequence[Update]], *, to_all_models: bool) -> str | None:
    """The model that every rank gave the same rows at every step: the first of a step, and maybe all others too."""
    inputs = [[_inputs(update) for update in updates] for updates in ranks]
    if not to_all_models:
        inputs = [[[s for s in step if s.key[0] == step[0].key[0]] for step in steps] for steps in inputs]
    chief, *others = [[sighting for step in steps for sighting in step] for steps in inputs]
    for other in others:
        if len(other) != len(chief) or not all(map(_are_equal, chief, other)):
            return None
    # Examples that are all alike tell nothing.
    firsts = [sighting.rows for sighting in chief if sighting.key == chief[0].key]
    return chief[0].layer if firsts and len(np.unique(np.concatenate(firsts), axis=0)) > 1 else None


def _are_equal(one: Sighting, other: Sighting) -> bool:
    return one.rows.shape == other.rows.shape and np.allclose(one.rows, other.rows, rtol=1e-6, atol=0)


def batch_sizes(one: Update, many: Sequence[Update]) -> tuple[int, int] | None:
    """The rows of the first input on one rank and over all, if each rank took as many as one does alone."""
    if not (inputs := _inputs(one)):
        return None
    rows = [sum(len(s.rows) for s in update.sightings if s.key == inputs[0].key) for update in (one, *many)]
    same = _by_tensor(one)[inputs[0].key].rows
    # An input that is no batch, such as a table of classes, is the same everywhere.
    if len(set(rows)) > 1 or all(_are_among(_by_tensor(u)[inputs[0].key].rows, same, 1e-6) for u in many):
        return None
    return rows[0], sum(rows[1:])


def _pairs(one: Update, many: Sequence[Update]) -> list[tuple[Sighting, list[Sighting]]]:
    ranks = list(map(_by_tensor, many))
    tensors = _by_tensor(one).items()
    return [(sighting, [rank[key] for rank in ranks]) for key, sighting in tensors if all(key in r for r in ranks)]


def first_parting(one: Update, many: Sequence[Update], tolerance: float) -> Sighting | None:
    """The first tensor of the forward pass whose rows on the ranks are not those of the one rank."""
    for reference, parts in _pairs(one, many):
        rows = np.concatenate([part.rows for part in parts])
        # Local statistics may be within 16-bit rounding of the global ones, and are wrong all the same.
        limit = min(tolerance, _BATCH_NORM_TOLERANCE) if parts[0].role is Role.BATCH_NORM else tolerance
        if reference.role is not Role.SLOPE and not (
            _are_among(rows, reference.rows, limit) and _are_among(reference.rows, rows, limit)
        ):
            return parts[0]
    return None


class Slopes(NamedTuple):
    """How the loss depends on a model's output on the ranks, set against the same rows on one rank."""

    layer: str
    factors: list[float]  # for each rank, the multiple that fits best
    misfit: float  # the largest share that such a multiple leaves unexplained


def slopes(one: Update, many: Sequence[Update], tolerance: float) -> list[Slopes]:
    """Of a loss that treats each example apart, a rank has a multiple of the one rank's, whatever its divisor."""
    found = []
    for reference, parts in _pairs(one, many):
        if reference.role is Role.SLOPE and len(reference.rows):
            fits = [fit for part in parts if (fit := _fit_rows(reference.rows, part.rows, tolerance))]
            if fits:
                found.append(Slopes(reference.layer, [factor for factor, _ in fits], max(left for _, left in fits)))
    return found


def _fit_rows(reference: np.ndarray, own: np.ndarray, tolerance: float) -> tuple[float, float] | None:
    (outputs, expected), (own_outputs, found) = np.hsplit(reference, 2), np.hsplit(own[:_MOST_ROWS], 2)
    distances = _distances(own_outputs, outputs)
    # A row is known by its output, unless another has much the same.
    known = (distances <= 4 * distances.min(1, keepdims=True) + tolerance / _SLACK).sum(1) == 1
    return fit(expected[distances.argmin(1)[known]], found[known])


def fit(reference: np.ndarray, other: np.ndarray) -> tuple[float, float] | None:
    """The multiple of `reference` that is nearest to `other`, and the share of `other` that it misses."""
    if not (np.any(reference) and np.any(other) and np.isfinite(reference).all() and np.isfinite(other).all()):
        return None
    factor = np.vdot(reference, other) / np.vdot(reference, reference)
    return float(factor), float(np.linalg.norm(other - factor * reference) / np.linalg.norm(other))


def losses_differ(ranks: Sequence[Sequence[Update]]) -> bool:
    """Whether the ranks ask other things of the same outputs, as when each takes its own nodes of one graph."""
    chiefs, *others = ([s.rows for u in updates for s in u.sightings if s.role is Role.SLOPE] for updates in ranks)
    return any(not np.array_equal(one, other) for own in others for one, other in zip(chiefs, own, strict=False))
