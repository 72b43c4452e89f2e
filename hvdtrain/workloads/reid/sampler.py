"""Batches of K images of each of P identities."""

import numpy as np


class PKSampler:
    """A `sampler` for `hvdtrain.Loop`. Each pass takes the identities in a new order, and leaves out the remainder."""

    def __init__(self, labels: np.ndarray, p: int, k: int, seed: int) -> None:
        order = np.argsort(labels, kind="stable")
        self._images = np.split(order, np.flatnonzero(np.diff(labels[order])) + 1)
        self._p, self._k, self._seed = p, k, seed
        self._order = -1, order

    def __call__(self, step: int, rng: np.random.Generator) -> np.ndarray:
        """Indices of shape (P * K,), an identity's next to each other. One with too few images repeats them evenly."""
        passes, turn = divmod(step - 1, len(self._images) // self._p)
        if self._order[0] != passes:
            self._order = passes, np.random.RandomState([self._seed, passes]).permutation(len(self._images))
        chosen = self._order[1][turn * self._p : (turn + 1) * self._p]
        return np.concatenate([np.resize(rng.permutation(self._images[identity]), self._k) for identity in chosen])
