"""How far a run has come, and how far it is to go."""

from dataclasses import dataclass

from hvdtrain.data.counts import in_whole_groups, require_count
from hvdtrain.data.feed import Feed, LocalBatch, ReadRequest


@dataclass(frozen=True)
class Position:
    """No count depends on the number of ranks. Checkpoints store the fields by name, so the names must not change."""

    step: int = 0  # steps taken by all the calls that share the run folder
    own_steps: int = 0  # steps taken by this call of `fit`, or this `Loop`
    epoch: int = 0
    in_epoch: int = 0  # steps taken in this epoch
    passes: int = 0  # whole passes over the data
    offset: int = 0  # batches taken from this pass
    clock: int = 0  # the `rng_step` of the next batch, which keys its randomness
    mark: int | None = None  # the `fingerprint` of the last batch, or of all the examples
    iterator_state: str | None = None  # that of the last batch, within a pass

    def read_request(self, seed: int, limit: int | None = None) -> ReadRequest:
        """The request for the batches that follow this position."""
        return ReadRequest(
            seed,
            self.clock,
            self.passes,
            self.offset,
            limit,
            fingerprint=self.mark,
            iterator_state=self.iterator_state if self.offset else None,
            first_rng_step=self.clock - self.own_steps,
        )

    def after(self, batch: LocalBatch, *, ends_epoch: bool, ends_pass: bool) -> "Position":
        return Position(
            step=self.step + 1,
            own_steps=self.own_steps + 1,
            epoch=self.epoch + ends_epoch,
            in_epoch=0 if ends_epoch else self.in_epoch + 1,
            passes=self.passes + ends_pass,
            offset=0 if ends_pass else self.offset + 1,
            clock=self.clock + 1,
            mark=batch.fingerprint,
            iterator_state=None if ends_pass else batch.iterator_state,
        )


@dataclass(frozen=True)
class RunLength:
    """A run is complete after `epochs` or `steps`. It pauses after the step `stop_at`, and can be continued later.

    An epoch goes on past `steps_per_epoch` until it has taken a multiple of `group_size` steps, as in Keras.
    """

    epochs: int | None = None
    steps: int | None = None
    steps_per_epoch: int | None = None
    stop_at: int | None = None
    group_size: int = 1

    def __post_init__(self) -> None:
        require_count("epochs", self.epochs, least=0)
        for name in ("steps", "steps_per_epoch", "stop_at"):
            require_count(name, getattr(self, name))

    @property
    def epoch_length(self) -> int | None:
        """The steps after which an epoch ends, unless the data ends first."""
        return in_whole_groups(self.steps_per_epoch, self.group_size)

    def is_complete(self, position: Position) -> bool:
        return _reached(position.epoch, self.epochs) or _reached(position.own_steps, self.steps)

    def should_stop(self, position: Position) -> bool:
        """Whether the run is complete or paused."""
        return self.is_complete(position) or _reached(position.step, self.stop_at)

    def last_step(self, feed: Feed, position: Position) -> int | None:
        """The step after which this call will return, if that can be known."""
        ends = [self.stop_at, None if self.steps is None else position.step + self.steps - position.own_steps]
        if self.epochs is not None and (per_epoch := self.epoch_length or feed.num_batches):
            ends.append(position.step + (self.epochs - position.epoch) * per_epoch - position.in_epoch)
        return min((end for end in ends if end is not None), default=None)


def _reached(count: int, limit: int | None) -> bool:
    return limit is not None and count >= limit
