"""Sending tensors of types that Horovod lacks."""

import tensorflow as tf

from hvdtrain.parallel.collectives import Exchange

TYPES = (tf.uint8, tf.int8, tf.int32, tf.int64, tf.bfloat16, tf.float16, tf.float32, tf.float64)


def encoded(tensor: tf.Tensor, *, for_sum: bool = False) -> tf.Tensor:
    """In a type that Horovod has, and that holds it exactly. A complex number gets an axis for its two parts."""
    dtype = tensor.dtype
    if dtype.is_complex:
        return tf.stack([tf.math.real(tensor), tf.math.imag(tensor)], -1)
    if dtype in TYPES and not (for_sum and dtype.size < 4):
        return tensor
    if dtype.is_floating:
        return tf.cast(tensor, tf.float32)
    return tf.cast(tensor, tf.int64 if dtype.size >= 4 else tf.uint8 if dtype.is_bool and not for_sum else tf.int32)


def decoded(tensor: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    if dtype.is_complex:
        return tf.complex(*tf.unstack(tf.cast(tensor, dtype.real_dtype), 2, -1))
    return tf.cast(tensor, dtype)


def allgather(exchange: Exchange, own: tf.Tensor) -> tf.Tensor:
    """`Exchange.allgather` for any type. Every rank must call."""
    if own.dtype != tf.string:
        return decoded(exchange.allgather(encoded(own)), own.dtype)
    lengths = exchange.allgather(tf.strings.length(own))
    joined = exchange.allgather(tf.io.decode_raw(tf.strings.reduce_join(tf.reshape(own, [-1])), tf.uint8))
    text = tf.strings.reduce_join(tf.gather([bytes([byte]) for byte in range(256)], tf.cast(joined, tf.int32)))
    flat = tf.reshape(lengths, [-1])
    return tf.reshape(tf.strings.substr(text, tf.cumsum(flat, exclusive=True), flat), tf.shape(lengths))
