"""Reading a run's variables for a checkpoint, when some of them are sharded over the ranks."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from hvdtrain.backend.shards import SHARD
from hvdtrain.backend.variables import Variable, host_view, variables_of
from hvdtrain.runtime import world
from hvdtrain.runtime.bulk import Transfer
from hvdtrain.storage import streamed
from hvdtrain.storage.streamed import Array, Streamed


class Gathering:
    """Takes this rank's shards as they are now, and offers them to `receivers`. Every rank must make it.

    A receiver then calls `read` for each variable of the state in order, and streams the results in the same order.
    Every rank ends with `finish`. Streaming and `finish` may be left to another thread.
    """

    def __init__(self, state: Mapping[str, object], receivers: Sequence[int]) -> None:
        self._transfer, rank = Transfer(), world.current().rank
        self._own: dict[int, np.ndarray] = {}
        # The sender and the bytes of each message that this rank has still to receive.
        self._expected: deque[tuple[int, int]] = deque()
        for slot in (variable for value in state.values() for variable in variables_of(value)):
            if (shard := SHARD.get(slot)) is None:
                continue
            own = self._own[id(slot)] = host_view(slot)
            for receiver in set(receivers) - {rank}:
                for piece in streamed.pieces_of(own):
                    self._transfer.send(piece.view(np.uint8), receiver)
            for sender, start, stop in shard.spans if rank in receivers else ():
                lengths = streamed.lengths(stop - start, own.dtype) if sender != rank else []
                self._expected += ((sender, length * own.itemsize) for length in lengths)

    @property
    def has_shards(self) -> bool:
        return bool(self._own)

    def read(self, variable: Variable) -> Array:
        """The variable's value now. On a CPU it is copied only if training changes it before it has been written."""
        if (shard := SHARD.get(variable)) is None:
            return host_view(variable)
        dtype = np.dtype(tf.as_dtype(variable.dtype).as_numpy_dtype)

        def pieces() -> Iterator[np.ndarray]:
            for sender, start, stop in shard.spans:
                if sender == shard.rank:
                    yield from streamed.pieces_of(self._own[id(variable)])
                else:
                    yield from (self._receive().view(dtype) for _ in streamed.lengths(stop - start, dtype))

        return Streamed(shard.whole, dtype, pieces)

    def _receive(self) -> np.ndarray:
        return self._transfer.receive(*self._expected.popleft())

    def finish(self) -> None:
        """Take what was not streamed, as after a failed write, so that no sender is left waiting."""
        while self._expected:
            self._receive()
        self._transfer.finish()
        self._own.clear()
