"""Which examples make up each global batch, and which of those are a rank's.

Nothing here depends on the number of ranks until a batch is sliced.
"""

import numpy as np

# These keep the streams that one seed feeds apart.
_ORDER, _SAMPLER, _EXAMPLE, _LAYERS = 1, 2, 3, 4


def slice_of(size: int, rank: int, ranks: int) -> tuple[int, int]:
    """The start and length of a rank's contiguous part of a batch. Low ranks take the remainder."""
    even, spare = divmod(size, ranks)
    return rank * even + min(rank, spare), even + (rank < spare)


def order(count: int, seed: int, clock: int) -> np.ndarray:
    """The shuffled indices of the pass over the data whose first batch is at `clock`."""
    # NumPy keeps RandomState's streams fixed across releases, which a resumed run depends on.
    return np.random.RandomState([seed, _ORDER, *divmod(clock, 2**32)]).permutation(count)


def batch_key(seed: int, clock: int) -> int:
    """The 62 bits from which a step's random layers draw."""
    return int(np.random.SeedSequence([seed, _LAYERS, clock]).generate_state(1, np.uint64)[0]) >> 2


def batch_generator(seed: int, clock: int) -> np.random.Generator:
    return np.random.default_rng([seed, _SAMPLER, clock])


def example_generator(seed: int, clock: int, position: int) -> np.random.Generator:
    return np.random.default_rng([seed, _EXAMPLE, clock, position])
