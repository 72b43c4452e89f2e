"""Deciding what kind of input the user gave. No other module looks at the type of `x`."""

from collections.abc import Callable, Iterable, Mapping, Sized
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from hvdtrain.data import arrays
from hvdtrain.data.batch_streams import BatchStream, IterableStream, PyDatasetStream
from hvdtrain.data.deferred_replays import DeferredReplays
from hvdtrain.data.feed import Feed
from hvdtrain.data.feed_options import FeedOptions
from hvdtrain.data.indexed_feed import IndexedFeed
from hvdtrain.data.sources import ArraySource, ExampleSource, Source
from hvdtrain.data.streamed_feed import GlobalBatchFeed, ShardFeed
from hvdtrain.data.tfrecords.dataset import TFRecords
from hvdtrain.data.tfrecords.source import TFRecordSource
from hvdtrain.errors import InputError
from hvdtrain.runtime import world


@dataclass(frozen=True)
class Examples:
    """Arrays, a user's source or `TFRecords`. We form the batches, and each rank loads only its own examples."""

    open_source: Callable[[FeedOptions], Source]

    def feed(self, options: FeedOptions, replays: DeferredReplays) -> Feed:
        return IndexedFeed(self.open_source(options), options)


@dataclass(frozen=True)
class Batches:
    """Data that is already batched.

    A dataset, a `PyDataset` or a generator gives every rank the same global batches. A function gives each rank a
    shard of its own, and is called once for each feed.
    """

    open_batches: Callable[[], Iterable[object]]
    make_feed: Callable[[BatchStream, FeedOptions], Feed]

    def feed(self, options: FeedOptions, replays: DeferredReplays) -> Feed:
        if options.validation_split or options.sampler:
            option = "a sampler" if options.sampler else "validation_split"
            raise InputError(f"{option} needs examples that can be indexed; pass arrays or a source")
        return self.make_feed(_stream_of(self.open_batches(), options, replays), options)


# Every rank must call `feed`.
Input = Examples | Batches


def classify(x: Any, y: object = None, sample_weight: object = None, *, pack: bool = True) -> Input:
    """What kind of input `x` is. Nothing is read yet. Not collective.

    Args:
        pack: Whether arrays become `(x, y, sample_weight)`, as Keras's steps expect. Otherwise a batch has the
            structure of `x`.
    """
    if isinstance(x, tuple | list | Mapping) or hasattr(x, "shape"):
        x = keras.utils.pack_x_y_sample_weight(*map(arrays.join_lists, (x, y, sample_weight))) if pack else x
        return Examples(lambda _: ArraySource(x))
    if y is not None or sample_weight is not None:
        raise InputError(f"x is a {type(x).__name__}, which brings its own targets; leave out y and sample_weight")
    if isinstance(x, TFRecords):
        return Examples(lambda options: TFRecordSource(x, training=options.training))
    if hasattr(x, "__len__") and hasattr(x, "__getitem__") and not isinstance(x, keras.utils.PyDataset | str):
        return Examples(lambda _: ExampleSource(x))
    if isinstance(x, keras.utils.PyDataset | Iterable) and not isinstance(x, str):
        return Batches(lambda: x, GlobalBatchFeed)
    if callable(x):
        return Batches(lambda: x(world.current()), ShardFeed)
    raise InputError(
        f"a {type(x).__name__} is not data; pass arrays, a source, a dataset, or a function that returns one"
    )


def _stream_of(x: Iterable[object], options: FeedOptions, replays: DeferredReplays) -> BatchStream:
    """Separate from `classify`, because the batches of a shard exist only once the user's function has been called."""
    if isinstance(x, keras.utils.PyDataset):
        return PyDatasetStream(x, options, replays)
    if isinstance(x, tf.data.Dataset):
        # The cardinality is negative if it is unknown or infinite.
        count = int(x.cardinality())
        return IterableStream(x, count if count >= 0 else None, replays)
    return IterableStream(x, len(x) if isinstance(x, Sized) else None, replays)
