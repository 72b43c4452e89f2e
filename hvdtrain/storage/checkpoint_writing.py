"""Writing a checkpoint into the run folder: the chief writes, and the other ranks send it their shards meanwhile."""

import contextlib
from collections.abc import Callable, Iterator

from hvdtrain.errors import InputError
from hvdtrain.runtime import control, notices, world
from hvdtrain.storage.checkpoint import Checkpoint, State
from hvdtrain.storage.gathering import Gathering
from hvdtrain.storage.run_folder import RunFolder


class Abandoned(Exception):
    """Raised by an array, as it is streamed, to leave the checkpoint unwritten."""


class CheckpointWriting:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._written_step: int | None = None
        self._failing = False

    def write(
        self,
        step: int,
        state: State,
        of_chief: Callable[[], Checkpoint],
        of_replica: Callable[[Gathering], Checkpoint],
        *,
        last: bool,
    ) -> None:
        """Write what the two functions return on the chief, together. Every rank must call.

        It is written in the background, and a failure is only a warning. With `last`, it is on disk when this returns,
        and a failure is an error.
        """
        writer, is_chief, parts = self._folder.writer, world.current().is_chief, list[Checkpoint]()
        wait = writer.wait_for_all if last else writer.wait_for_room

        def prepare() -> bool:
            wait()
            if not (last and self._written_step == step):
                with self._reporting(step, last=last):
                    parts.append(of_chief())
            return bool(parts)

        if not control.with_files(prepare):
            return
        gathering = Gathering(state, [0])
        if is_chief:
            parts.append(of_replica(gathering))
        elif gathering.has_shards:
            # This is short, since the chief has received what the earlier tasks sent.
            wait()
            writer.submit(gathering.finish)

        def save() -> None:
            try:
                with self._reporting(step, last=last), contextlib.suppress(Abandoned):
                    self._folder.save(parts[0].plus(parts[1]), step)
                    self._written_step, self._failing = step, False
            finally:
                parts.clear()
                gathering.finish()

        if last:
            control.with_files(save)
            writer.wait_for_all()
        elif is_chief:
            writer.submit(save)

    @contextlib.contextmanager
    def _reporting(self, step: int, *, last: bool) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            failure = f"cannot write the checkpoint of step {step} to {self._folder.path}: {error.strerror or error}"
            if last:
                raise InputError(f"{failure}; mend that and run again, to continue from the last good one") from None
            if not self._failing:
                notices.warn(f"{failure}; training goes on, and the earlier ones are kept")
            self._failing = True
