"""This process's place in the job, as tensors."""

import tensorflow as tf

from hvdtrain.compat import job, process_sets


def rank_op(name: str | None = None) -> tf.Tensor:
    return tf.constant(job.rank(), name=name)


def size_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    subset = process_sets.subset_numbered(process_set_id)
    return tf.constant(len(subset.ranks) if subset else job.size(), name=name)


def process_set_included_op(process_set_id: int = 0, name: str | None = None) -> tf.Tensor:
    """1 if this rank is a member, and otherwise 0."""
    subset = process_sets.subset_numbered(process_set_id)
    return tf.constant(int(subset is None or job.rank() in subset.ranks), name=name)


def local_rank_op(name: str | None = None) -> tf.Tensor:
    return tf.constant(job.local_rank(), name=name)


def local_size_op(name: str | None = None) -> tf.Tensor:
    return tf.constant(job.local_size(), name=name)
