"""Reading a PyTorch `DataLoader`, so that every rank gets the same batches.

A loader shuffles and augments with PyTorch's global generator, which each process seeds at random. While a loader
works, that generator is therefore given a state that follows from the run's seed and the pass.
"""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from typing import Any

from hvdtrain.data import sampler
from hvdtrain.data.batch_streams import HostBatch, IterableStream, nonempty
from hvdtrain.data.deferred_replays import DeferredReplays
from hvdtrain.data.feed import ReadRequest

# Training and validation data are read on two threads, and there is one generator.
_GENERATOR = threading.Lock()


class TorchStream(IterableStream):
    """Loaders with different numbers for `shard` draw different random numbers."""

    _x: Any

    def __init__(self, x: Any, shard: int, replays: DeferredReplays) -> None:
        super().__init__(x, len(x) if hasattr(x.dataset, "__len__") else None, replays)
        self._shard = shard

    def _iterate(self, request: ReadRequest, number: int) -> Iterator[HostBatch]:
        if hasattr(self._x.sampler, "set_epoch"):
            # Keras also counts from 1, since its `fit` ends an epoch before it begins the first.
            self._x.sampler.set_epoch(number + 1)
        key = request.seed, request.first_rng_step, number, self._shard
        with _seeded(sampler.loader_seed(*key, 0)):
            iterator = iter(self._x)

        def batches() -> Iterator[object]:
            for index in itertools.count(1):
                with _seeded(sampler.loader_seed(*key, index)):
                    batch = next(iterator, None)
                if batch is None:
                    return
                yield _with_lists_of_strings(batch)

        return nonempty(batches())


@contextlib.contextmanager
def _seeded(seed: int) -> Iterator[None]:
    import torch

    with _GENERATOR, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def _with_lists_of_strings(batch: object) -> object:
    """PyTorch collates the strings of examples that are tuples into a tuple."""
    if isinstance(batch, dict):
        return {key: _with_lists_of_strings(part) for key, part in batch.items()}
    if _is_tuple_of_strings(batch):
        return list(batch)  # type: ignore[call-overload]
    if not isinstance(batch, list):
        return batch
    # A list of those lists would be read as one array.
    return (tuple if any(map(_is_tuple_of_strings, batch)) else list)(map(_with_lists_of_strings, batch))


def _is_tuple_of_strings(part: object) -> bool:
    return isinstance(part, tuple) and bool(part) and isinstance(part[0], str | bytes)
