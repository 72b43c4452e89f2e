"""Giving every rank the weights that each has updated a shard of."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import keras
import tensorflow as tf

from hvdtrain.backend import slots
from hvdtrain.backend.variables import Variable, key_of, stored
from hvdtrain.parallel import buckets
from hvdtrain.parallel.collectives import Exchange
from hvdtrain.parallel.sharding.layout import Bucket, Layout


def message(bucket: Bucket, stand_ins: Mapping[str, Variable]) -> tf.Tensor:
    """This rank's shards of the bucket's variables, joined."""
    pairs = zip(bucket.variables, bucket.shards, strict=True)
    own = [stored(stand_ins[key_of(variable)]).read_value() for variable, shard in pairs if shard.size]
    return tf.reshape(buckets.join(own), [-1]) if own else tf.zeros([0], bucket.variables[0].dtype)


def allgather(filled: Sequence[Bucket], messages: Sequence[tf.Tensor]) -> None:
    """Assign the variables of each bucket from all ranks' messages. Every rank must call."""
    with Exchange("weights") as exchange:
        # The next forward pass needs the first layers first.
        for bucket, own in zip(filled[::-1], messages[::-1], strict=True):
            values = buckets.split(exchange.allgather(own), [shard.whole for shard in bucket.shards])
            for variable, value in zip(bucket.variables, values, strict=True):
                stored(variable).assign(value, read_value=False)


@contextlib.contextmanager
def changed_in_shards(optimizer: keras.Optimizer, layout: Layout) -> Iterator[dict[str, Variable]]:
    """The optimizer sees shards in the block, and all ranks then get what it did to them. Every rank must call."""
    with slots.standing_in(optimizer, layout.shards) as stand_ins:
        yield stand_ins
        allgather(layout.buckets, [message(bucket, stand_ins) for bucket in layout.buckets])
