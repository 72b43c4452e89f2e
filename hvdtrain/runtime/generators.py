"""The global random generators of Python and NumPy: seeding them, handing them on, and drawing from copies."""

import contextlib
import os
import pickle
import random
import secrets
import threading
from collections.abc import Callable, Iterator

import numpy as np

from hvdtrain.runtime.scoped import assigned


class _Entropy:
    """Stands in for the system's random bits, from which NumPy seeds a generator that is given no seed."""

    def __init__(self, source: random.Random) -> None:
        self.source, self._process = source, os.getpid()

    def __call__(self, bits: int) -> int:
        # Forked workers would all draw the same.
        return self.source.getrandbits(bits) if os.getpid() == self._process else secrets.randbits(bits)


def seed_all(seed: int) -> None:
    """Seed Python and NumPy, and also each later `default_rng()`."""
    random.seed(seed)
    np.random.seed(seed)
    vars(np.random.bit_generator)["randbits"] = _Entropy(random.Random(f"entropy {seed}"))


def states() -> bytes:
    """Of all that `seed_all` has seeded."""
    entropy = vars(np.random.bit_generator).get("randbits")
    return pickle.dumps((random.getstate(), np.random.get_state(), getattr(entropy, "source", None)))


def set_states(saved: bytes) -> None:
    python, numpy, source = pickle.loads(saved)
    random.setstate(python)
    np.random.set_state(numpy)
    if source:
        vars(np.random.bit_generator)["randbits"] = _Entropy(source)


class GlobalGenerators:
    """The states of Python's and NumPy's global generators when this was made."""

    def __init__(self) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state()

    @contextlib.contextmanager
    def replayed(self) -> Iterator[random.Random]:
        """In the block, this thread's calls of `random.*` and `np.random.*` start from those states. Gives Python's."""
        python, numpy = random.Random(), np.random.RandomState()
        python.setstate(self._python)
        numpy.set_state(self._numpy)
        with assigned(random, **_diverted(random, python)), assigned(np.random, **_diverted(np.random, numpy)):
            yield python


def _diverted(module: object, generator: object) -> dict[str, Callable[..., object]]:
    thread = threading.get_ident()

    def divert(real: Callable[..., object], own: Callable[..., object]) -> Callable[..., object]:
        def draw(*args: object, **kwargs: object) -> object:
            # Someone may have kept this function beyond the block.
            is_own = threading.get_ident() == thread and getattr(module, real.__name__, None) is not real
            return (own if is_own else real)(*args, **kwargs)

        return draw

    names = (name for name in dir(generator) if not name.startswith("_") and callable(getattr(module, name, None)))
    return {name: divert(getattr(module, name), getattr(generator, name)) for name in names}
