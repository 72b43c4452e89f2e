"""Phrases that several messages share."""

import itertools
from collections.abc import Iterable


def ranks_in_words(ranks: Iterable[int]) -> str:
    """Such as `rank 3`, or `ranks 0, 2, 5-63`."""
    ordered = sorted(ranks)
    parts = []
    for _, pairs in itertools.groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [str(rank) for _, rank in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 2 else run
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(parts)}"
