"""One pass over data without training: what `evaluate` and `predict` share."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from hvdtrain.runtime import world
from hvdtrain.runtime.errors import InputError
from hvdtrain.training import schedule
from hvdtrain.training.batch import Batch
from hvdtrain.training.callbacks import Callbacks
from hvdtrain.training.feed import Cursor, Feed
from hvdtrain.training.inputs import require_count

# Layers that stay random at inference draw afresh for every batch, from clocks that training never reaches.
_clocks = itertools.count(2**31)


def batches(feed: Feed, steps: int | None) -> Iterator[Batch]:
    """The batches of one pass in order, or the first `steps`. Every rank must read them in step."""
    require_count("steps", steps)
    seed, found = world.current().seed, False
    with contextlib.closing(feed.read(Cursor(seed, limit=steps))) as parts:
        for part in parts:
            found = True
            yield schedule.batch_of(part, seed, schedule.Position(clock=next(_clocks)))
    if not found:
        raise InputError("the dataset has no batches; check its path, any filter, and drop_remainder")


def run(
    model: Any,
    mode: str,
    batches: Iterator[Batch],
    callbacks: Callbacks,
    take: Callable[[Batch], dict[str, Any]],
) -> dict[str, Any]:
    """Call `take` on each batch between the callbacks of `mode`, and return its last logs."""
    stop = "stop_evaluating" if mode == "test" else "stop_predicting"
    setattr(model, stop, False)
    callbacks.call(f"on_{mode}_begin", {})
    logs: dict[str, Any] = {}
    for index, batch in enumerate(batches):
        callbacks.before_batch(mode, index)
        logs = take(batch)
        callbacks.after_batch(mode, index, logs)
        if getattr(model, stop):
            break
    return logs
