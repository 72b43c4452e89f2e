"""What happens to a tensor before and after it is reduced.

Horovod's engine would do this itself, but not under XLA, and on a GPU only with CUDA kernels that our build lacks.
"""

import numbers
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from hvdtrain.compat import refusals
from hvdtrain.compat.choices import Adasum, Average, Compression, Compressor, ReduceOp, Sum
from hvdtrain.errors import InputError
from hvdtrain.runtime import world

_CARRIED = (tf.uint8, tf.int8, tf.bfloat16, tf.float16)


@dataclass(frozen=True)
class Arithmetic:
    op: ReduceOp
    prescale: float = 1.0
    postscale: float = 1.0
    compression: Compressor = Compression.none

    def __post_init__(self) -> None:
        if not (hasattr(self.compression, "compress") and hasattr(self.compression, "decompress")):
            raise InputError(
                f"compression {self.compression!r} is unknown; pass hvd.Compression.none or hvd.Compression.fp16"
            )
        for factor in (self.prescale, self.postscale):
            if tf.is_symbolic_tensor(factor) or not (isinstance(factor, numbers.Real) or hasattr(factor, "dtype")):
                raise InputError(f"a scale factor is {factor!r}; give a Python number, or multiply the tensor yourself")

    def require_suits(self, dtype: tf.DType) -> None:
        if dtype.is_bool:
            raise InputError("a reduction got booleans; cast them to int32, and use op=hvd.Min or op=hvd.Max")
        if self.op != Adasum:
            return
        if not dtype.is_floating:
            raise InputError(f"Adasum got a tensor of {dtype.name}; cast it to a floating-point type")
        if world.subset():
            refusals.refuse("Adasum in a process set", "use all ranks, or op=hvd.Average")
        if (size := world.current().size).bit_count() != 1:
            refusals.refuse(f"Adasum on {size} ranks", "use a power of two, or op=hvd.Average")

    def sums_as_float16(self, dtype: tf.DType) -> bool:
        """Whether our own compression takes the place of Horovod's bare cast, which can overflow."""
        return self.compression is Compression.fp16 and self.op in (Average, Sum) and dtype.is_floating

    def codec(self, dtype: tf.DType) -> Compressor:
        is_replaced = self.compression is Compression.fp16 and (self.op == Adasum or self.sums_as_float16(dtype))
        return Compression.none if is_replaced else self.compression

    def before(self, tensor: tf.Tensor) -> tf.Tensor:
        return widened(scaled(tensor, self.prescale))

    def after(self, total: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
        """`dtype` is the type that `before` was given."""
        divisor = world.current().size if self.op == Average else 1
        if dtype.is_integer and self.postscale == 1:
            # The engine multiplies by the reciprocal, which makes the average of 49 ones 0.
            return tf.cast(tf.truncatediv(total, tf.cast(divisor, total.dtype)) if divisor > 1 else total, dtype)
        if dtype == tf.float16:
            # The engine rounds the sum before it scales it. So do we, unless that overflows.
            rounded = tf.cast(tf.cast(total, dtype), total.dtype)
            total = tf.where(tf.math.is_finite(rounded), rounded, total)
        return tf.cast(scaled(total, self.postscale, divisor), dtype)


def scaled(tensor: tf.Tensor, factor: float, divisor: int = 1) -> tf.Tensor:
    """As the engine scales: integers in float64, and narrow floats in float32, by a factor that is a float32.

    Only float64 gets the exact factor.
    """
    if factor == 1 and divisor == 1:
        return tensor
    wide = tf.float64 if tensor.dtype.is_integer or tensor.dtype == tf.float64 else tf.float32
    number = float(factor if tensor.dtype == tf.float64 else np.float32(factor)) / divisor
    return tf.cast(tf.cast(tensor, wide) * tf.constant(number, wide), tensor.dtype)


def widened(tensor: tf.Tensor) -> tf.Tensor:
    """In a type that Horovod has, and in which the sum does not overflow where the average would not."""
    if tensor.dtype.size < 4:
        return tf.cast(tensor, tf.float32 if tensor.dtype.is_floating else tf.int32)
    return tf.cast(tensor, tf.int64) if tensor.dtype.is_unsigned else tensor


def carried(tensor: tf.Tensor) -> tf.Tensor:
    """In a type that Horovod has, for a collective that does no arithmetic."""
    return tensor if tensor.dtype in _CARRIED else widened(tensor)
