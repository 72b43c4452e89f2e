"""A shard: the range of a variable's elements that one rank holds."""

import dataclasses
import math
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from hvdtrain.backend.attachments import Attachment


class Span(NamedTuple):
    """The elements from `start` to `stop`, counted through the flattened variable, belong to `rank`."""

    rank: int
    start: int
    stop: int


@dataclass(frozen=True)
class Shard:
    """What `rank` holds of a variable of the shape `whole`.

    Attributes:
        spans: Those of all ranks that hold anything, in order.
        by_rows: Whether every span is whole rows. A shard then keeps the variable's axes, and is otherwise flat.
    """

    whole: tuple[int, ...]
    spans: tuple[Span, ...]
    rank: int
    by_rows: bool = False

    @property
    def span(self) -> Span:
        return next((span for span in self.spans if span.rank == self.rank), Span(self.rank, 0, 0))

    @property
    def size(self) -> int:
        return self.span.stop - self.span.start

    @property
    def is_whole(self) -> bool:
        return self.size == math.prod(self.whole)

    @property
    def shape(self) -> tuple[int, ...]:
        if self.is_whole:
            return self.whole
        return (self.size // math.prod(self.whole[1:]), *self.whole[1:]) if self.by_rows else (self.size,)

    def of(self, tensor: tf.Tensor) -> tf.Tensor:
        """This rank's elements of a tensor of the whole shape."""
        _, start, stop = self.span
        if self.is_whole:
            return tensor
        return tf.reshape(tf.reshape(tensor, [-1])[start:stop], tf.constant(self.shape, tf.int64))

    def for_shape(self, whole: tuple[int, ...]) -> "Shard":
        """The shard of a slot of this variable. A slot of another shape goes whole to the variable's first rank."""
        if whole == self.whole:
            return self
        spans = (Span(self.spans[0].rank, 0, math.prod(whole)),)
        return dataclasses.replace(self, whole=whole, spans=spans, by_rows=False)


# Of an optimizer's variable that holds only a shard.
SHARD = Attachment[Shard]("shard")
