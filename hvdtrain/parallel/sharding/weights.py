"""Giving every rank the weights that each has updated a shard of."""

import contextlib
import math
from collections.abc import Iterator, Mapping, Sequence

import keras
import tensorflow as tf

from hvdtrain.backend.stand_ins import standing_in
from hvdtrain.backend.variables import Variable, key_of, stored
from hvdtrain.parallel import buckets
from hvdtrain.parallel.collectives import Exchange
from hvdtrain.parallel.sharding.layout import Bucket, Layout


@contextlib.contextmanager
def changed_in_shards(layouts: Sequence[tuple[keras.Optimizer, Layout]]) -> Iterator[dict[str, Variable]]:
    """The optimizers see shards in the block, and all ranks then get what was done to them. Every rank must call.

    Yields the shards' stand-ins, by the keys of their variables.
    """
    stand_ins: dict[str, Variable] = {}
    with contextlib.ExitStack() as stack:
        for optimizer, layout in layouts:
            stand_ins |= stack.enter_context(standing_in(optimizer, layout.shards))
        yield stand_ins
        with Exchange("weights") as exchange:
            for bucket in [bucket for _, layout in layouts for bucket in layout.buckets]:
                joined = exchange.allgather(_own(bucket, stand_ins), sum(math.prod(s.whole) for s in bucket.shards))
                values = buckets.split(joined, [shard.whole for shard in bucket.shards])
                for variable, value in zip(bucket.variables, values, strict=True):
                    stored(variable).assign(value, read_value=False)


def _own(bucket: Bucket, stand_ins: Mapping[str, Variable]) -> tf.Tensor:
    """This rank's shards of the bucket's variables, joined."""
    pairs = zip(bucket.variables, bucket.shards, strict=True)
    own = [stored(stand_ins[key_of(variable)]).read_value() for variable, shard in pairs if shard.size]
    return tf.reshape(buckets.join(own), [-1]) if own else tf.zeros([0], bucket.variables[0].dtype)
