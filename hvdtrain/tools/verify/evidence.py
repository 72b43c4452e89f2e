"""What the rows that went through the model say about a difference.

Ranks may split a batch in any order, so rows are compared as sets.
"""

from collections.abc import Hashable, Sequence

import numpy as np

from hvdtrain.tools.verify.recording import Role, TensorRecord, Update

_MOST_ROWS = 256
# A factor on the tolerance. A row's sketch is imprecise, and different rows are far apart anyway.
_SLACK = 10


def _by_tensor(update: Update) -> dict[Hashable, TensorRecord]:
    """One record per tensor, with the rows of all its calls, in the order of each tensor's last call."""
    calls: dict[Hashable, list[TensorRecord]] = {}
    for record in update.tensor_records:
        calls[record.key] = [*calls.pop(record.key, []), record]
    return {key: same[0]._replace(rows=np.concatenate([s.rows for s in same])) for key, same in calls.items()}


def _inputs(update: Update) -> list[TensorRecord]:
    return [record for record in update.tensor_records if record.role is Role.INPUT]


def _distances(rows: np.ndarray, among: np.ndarray) -> np.ndarray:
    """The distances from the first `_MOST_ROWS` of `rows` to each of `among`, relative to the mean norm of `among`."""
    length = float(np.mean(among[:, -1])) or 1.0
    return np.array([np.abs(among - row).max(1) for row in rows[:_MOST_ROWS]]).reshape(-1, len(among)) / length


def _are_among(rows: np.ndarray, among: np.ndarray, tolerance: float) -> bool:
    return bool((_distances(rows, among).min(1) <= _SLACK * tolerance).all()) if len(among) else not len(rows)


def repeated_input(ranks: Sequence[Sequence[Update]], *, to_all_models: bool) -> str | None:
    """The name of a step's first model, if every rank gave it the same rows at every step.

    With `to_all_models`, the inputs of the step's other models must be equal too.
    """
    inputs = [[_inputs(update) for update in updates] for updates in ranks]
    if not to_all_models:
        inputs = [[[s for s in step if s.key[0] == step[0].key[0]] for step in steps] for steps in inputs]
    chief, *others = [[record for step in steps for record in step] for steps in inputs]
    for other in others:
        if len(other) != len(chief) or not all(map(_are_equal, chief, other)):
            return None
    # If all examples are equal, equal inputs on the ranks prove nothing.
    firsts = [record.rows for record in chief if record.key == chief[0].key]
    return chief[0].layer if firsts and len(np.unique(np.concatenate(firsts), axis=0)) > 1 else None


def _are_equal(one: TensorRecord, other: TensorRecord) -> bool:
    return one.rows.shape == other.rows.shape and np.allclose(one.rows, other.rows, rtol=1e-6, atol=0, equal_nan=True)


def batch_sizes(one: Update, many: Sequence[Update]) -> tuple[int, int] | None:
    """The global batch size on one rank and on many, if each of the many took a whole one-rank batch."""
    if not (inputs := _inputs(one)):
        return None
    rows = [sum(len(s.rows) for s in update.tensor_records if s.key == inputs[0].key) for update in (one, *many)]
    same = _by_tensor(one)[inputs[0].key].rows
    # An input that is not a batch, such as a table of classes, is the same everywhere.
    if len(set(rows)) > 1 or all(_are_among(_by_tensor(u)[inputs[0].key].rows, same, 1e-6) for u in many):
        return None
    return rows[0], sum(rows[1:])


def _pairs(one: Update, many: Sequence[Update]) -> list[tuple[TensorRecord, list[TensorRecord]]]:
    ranks = list(map(_by_tensor, many))
    tensors = _by_tensor(one).items()
    return [(record, [rank[key] for rank in ranks]) for key, record in tensors if all(key in r for r in ranks)]


def first_divergence(one: Update, many: Sequence[Update], tolerance: float) -> TensorRecord | None:
    """The first tensor of the forward pass whose rows on the ranks are not those of the one rank."""
    for reference, parts in _pairs(one, many):
        rows = np.concatenate([part.rows for part in parts])
        if reference.role is not Role.OWN_GRADIENTS and not (
            _are_among(rows, reference.rows, tolerance) and _are_among(reference.rows, rows, tolerance)
        ):
            return parts[0]
    return None


def has_outputs(one: Update, many: Sequence[Update]) -> bool:
    """Whether the output of a model was seen in all runs."""
    return any(reference.role is Role.OUTPUT for reference, _ in _pairs(one, many))


def fit(reference: np.ndarray, other: np.ndarray) -> tuple[float, float] | None:
    """The least-squares factor from `reference` to `other`, and the residual relative to the norm of `other`."""
    if not (np.any(reference) and np.any(other) and np.isfinite(reference).all() and np.isfinite(other).all()):
        return None
    factor = np.vdot(reference, other) / np.vdot(reference, reference)
    return float(factor), float(np.linalg.norm(other - factor * reference) / np.linalg.norm(other))


def losses_differ(ranks: Sequence[Sequence[Update]]) -> bool:
    """Whether the ranks' own gradients differ, as when each rank's loss covers its own nodes of one graph."""
    chiefs, *others = (
        [s for u in updates for s in u.tensor_records if s.role is Role.OWN_GRADIENTS] for updates in ranks
    )
    return any(not _are_equal(one, other) for own in others for one, other in zip(chiefs, own, strict=False))
