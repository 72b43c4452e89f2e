"""The values that the arguments `op` and `compression` take."""

import enum
from typing import Any


class ReduceOp(enum.IntEnum):
    """Numbered as in Horovod's library, to which they are passed."""

    Average = 0
    Sum = 1
    Adasum = 2
    Min = 3
    Max = 4
    Product = 5


Average, Sum, Adasum, Min, Max, Product = ReduceOp


class _Unchanged:
    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        return tensor, None

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        return tensor


class _Halved:
    """These serve scripts that call them. Our own sums are scaled as well, so that they cannot overflow."""

    @staticmethod
    def compress(tensor: Any) -> tuple[Any, Any]:
        import tensorflow as tf

        return tf.cast(tensor, tf.float16 if tensor.dtype.is_floating else tensor.dtype), tensor.dtype

    @staticmethod
    def decompress(tensor: Any, ctx: Any) -> Any:
        import tensorflow as tf

        return tf.cast(tensor, ctx)


class Compression:
    """How floating-point values travel: as they are, or as float16."""

    none = _Unchanged
    fp16 = _Halved
