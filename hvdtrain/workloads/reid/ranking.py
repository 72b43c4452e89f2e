"""Ranking a gallery for each query, and scoring the rankings."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

# A block of distances has at most this many numbers.
_BLOCK = 2**23
# So many numbers of the gallery, and their differences from a query, stay in the processor's cache.
_CACHED = 2**15
NEAREST = 10


@dataclass(frozen=True)
class QueryResult:
    """How the gallery ranks for one query that has a match."""

    query: int
    average_precision: float
    first_match: int  # the rank of the first correct image, from 0
    nearest: np.ndarray  # rows of the gallery
    is_match: np.ndarray  # whether each of `nearest` has the query's identity


def distances(queries: np.ndarray, gallery: np.ndarray, metric: str, batch_size: int) -> Iterator[np.ndarray]:
    """Yields each query's distances, as float64 of shape (gallery,)."""
    rows, columns = max(min(batch_size, _BLOCK // len(gallery)), 1), max(_CACHED // gallery.shape[1], 1)
    for start in range(0, len(queries), rows):
        block = queries[start : start + rows].astype(np.float64)
        parts = (gallery[at : at + columns].astype(np.float64) for at in range(0, len(gallery), columns))
        yield from np.hstack([[_lengths(part - query, metric) for query in block] for part in parts])


def _lengths(differences: np.ndarray, metric: str) -> np.ndarray:
    """Differences keep equal images exactly tied, which a product of the two matrices would not."""
    if metric == "cityblock":
        return np.abs(differences, out=differences).sum(1)
    squares = np.einsum("ij,ij->i", differences, differences)
    return squares if metric == "sqeuclidean" else np.sqrt(squares)


def rank_queries(
    all_distances: Iterator[np.ndarray],
    labels: tuple[np.ndarray, np.ndarray],
    excluded: Callable[[int], np.ndarray],
    *,
    trapezoid: bool,
) -> Iterator[QueryResult]:
    """`labels` are those of the queries and of the gallery. Equally distant images rank in the gallery's order."""
    for query, found in enumerate(all_distances):
        kept = np.flatnonzero(~excluded(query))
        order = kept[np.argsort(found[kept], kind="stable")]
        is_match = labels[1][order] == labels[0][query]
        if len(places := np.flatnonzero(is_match)):
            precision = _by_trapezoids(places) if trapezoid else _by_steps(found[order], places)
            yield QueryResult(query, precision, int(places[0]), order[:NEAREST].copy(), is_match[:NEAREST].copy())


def _by_steps(ranked: np.ndarray, places: np.ndarray) -> float:
    """Average precision as in scikit-learn, where equal distances form one threshold."""
    matched = ranked[places]
    return float(np.mean(np.searchsorted(matched, matched, "right") / np.searchsorted(ranked, matched, "right")))


def _by_trapezoids(places: np.ndarray) -> float:
    earlier = np.arange(len(places))
    before = np.where(places > 0, earlier / np.maximum(places, 1), 1)
    return float(np.mean(before + (earlier + 1) / (places + 1)) / 2)
