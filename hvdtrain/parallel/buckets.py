"""Grouping tensors into messages."""

from collections.abc import Iterable

import tensorflow as tf


def fill(entries: Iterable[tuple[int, tf.DType, int]], limit: int) -> list[list[int]]:
    """Group (index, type, number of elements) in order, into buckets of one type and at most `limit` bytes.

    An entry over the limit has a bucket to itself.
    """
    buckets: list[list[int]] = []
    filling: dict[tf.DType, tuple[list[int], int]] = {}
    for index, dtype, elements in entries:
        size = elements * dtype.size
        bucket, used = filling.get(dtype, ([], 0))
        if not bucket or used + size > limit:
            bucket, used = [], 0
            buckets.append(bucket)
        bucket.append(index)
        filling[dtype] = bucket, used + size
    return buckets
