"""Passes over data that comes in ready-made batches."""

import itertools
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from hvdtrain.training import sampler
from hvdtrain.training.feed import Cursor


class BatchStream:
    """A `tf.data.Dataset`, a `PyDataset`, or any iterable of batches."""

    def __init__(self, data: Any, *, shuffle: bool, epoch: int | None = None) -> None:
        """`epoch` is the number of batches in an epoch, if that is not a whole pass."""
        self._data, self._shuffle, self._epoch = data, shuffle, epoch
        self.repeatable = not isinstance(data, Iterator)
        self._passes, self._begun = 0, False
        self.steps = _count(data)

    def read(self, cursor: Cursor) -> Iterator[Any]:
        # A dataset reshuffles for each pass, so a resumed run first goes through the motions of earlier ones.
        for _ in range(self._passes, cursor.passes):
            if isinstance(self._data, keras.utils.PyDataset):
                self._pass_epochs(-(-self.steps // self._epoch) if self.steps and self._epoch else 1)
            elif isinstance(self._data, tf.data.Dataset):
                iter(self._data)
        self._passes = cursor.passes + 1
        if isinstance(self._data, keras.utils.PyDataset):
            return self._read_by_index(cursor)
        end = None if cursor.limit is None else cursor.offset + cursor.limit
        return itertools.islice(self._data, cursor.offset, end)

    def _pass_epochs(self, count: int) -> None:
        for _ in range(count):
            self._data.on_epoch_begin()
            self._data.on_epoch_end()

    def _read_by_index(self, cursor: Cursor) -> Iterator[Any]:
        order: Any = itertools.count() if self.steps is None else range(self.steps)
        if self._shuffle and self.steps is not None:
            order = sampler.order(self.steps, cursor.seed, cursor.clock - cursor.offset)(np.arange(self.steps)).tolist()
        end = None if cursor.limit is None else cursor.offset + cursor.limit
        places = itertools.islice(enumerate(order), cursor.offset, end)
        if self._epoch and not self._begun:
            self._pass_epochs(cursor.offset // self._epoch)
        self._begun = True
        for _, epoch in itertools.groupby(places, lambda entry: entry[0] // self._epoch if self._epoch else 0):
            self._data.on_epoch_begin()
            yield from self._load(index for _, index in epoch)
            self._data.on_epoch_end()

    def _load(self, indices: Iterator[int]) -> Iterator[Any]:
        # Threads even where processes were asked for: a process must not fork once MPI has started.
        workers = max(1, getattr(self._data, "_workers", 1))
        with ThreadPoolExecutor(workers, "hvdtrain-load") as pool:
            pending: deque[Future[Any]] = deque()
            for index in indices:
                pending.append(pool.submit(self._data.__getitem__, index))
                if len(pending) == workers:
                    yield pending.popleft().result()
            yield from (batch.result() for batch in pending)


def _count(data: Any) -> int | None:
    if isinstance(data, keras.utils.PyDataset):
        return data.num_batches
    if isinstance(data, tf.data.Dataset):
        count = int(data.cardinality())
        return count if count >= 0 else None
    return len(data) if hasattr(data, "__len__") else None
