"""A Horovod timeline and a TensorBoard trace of a few steps, as the chief sees them."""

from pathlib import Path

import tensorflow as tf
from horovod.tensorflow import mpi_ops

from hvdtrain.files.locations import Location
from hvdtrain.runtime import notices, world

TIMELINE = "timeline.json"

_STEPS = 10


class Profile:
    """Leaves out the first step, whose time is mostly compilation. Not collective."""

    def __init__(self, folder: Path, shown: Location) -> None:
        """Write into `folder`, whose files end up in `shown`."""
        self._folder, self._shown = folder, shown
        self._steps_begun = 0
        self._trace: tf.profiler.experimental.Trace | None = None

    def begin_step(self, step: int) -> None:
        self._steps_begun += 1
        if self._steps_begun == 2:
            self._start(step)
        elif self._steps_begun == 2 + _STEPS:
            self._stop()
        elif self._trace:
            self._trace.__exit__(None, None, None)
            self._begin_trace(step)

    def _start(self, step: int) -> None:
        try:
            tf.profiler.experimental.start(str(self._folder))
        except tf.errors.OpError as error:
            return notices.warn(f"no profile is written ({error.message}); run one profiler at a time")
        if world.current().size > 1:
            mpi_ops.start_timeline(str(self._folder / TIMELINE))
        return self._begin_trace(step)

    def _begin_trace(self, step: int) -> None:
        self._trace = tf.profiler.experimental.Trace("train", step_num=step, _r=1)
        self._trace.__enter__()

    def _stop(self) -> None:
        if self._trace is None:
            return
        self._trace.__exit__(None, None, None)
        self._trace, timeline = None, ""
        if world.current().size > 1:
            mpi_ops.stop_timeline()
            if (self._folder / TIMELINE).is_file():
                timeline = f", and Horovod's timeline to {self._shown / TIMELINE}"
        try:
            tf.profiler.experimental.stop()
        except tf.errors.OpError as error:
            return notices.warn(f"cannot write the profile ({error.message}); training goes on without it")
        return notices.say(f"Wrote TensorBoard's trace to {self._shown / 'plugins' / 'profile'}{timeline}")

    def close(self) -> None:
        if self._steps_begun < 2:
            notices.warn("no profile is written, since it begins with the second step; take more steps")
        self._stop()
