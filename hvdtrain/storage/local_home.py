"""A run folder on a file system, in which the chief works directly."""

import contextlib
import shutil
from collections.abc import Sequence
from pathlib import Path

from hvdtrain.errors import InputError
from hvdtrain.files import atomic, run_layout
from hvdtrain.files.locations import Location
from hvdtrain.runtime import supervision
from hvdtrain.storage.folder_lock import FolderLock


class LocalHome:
    """`RemoteHome` has the same methods.

    Attributes:
        work: Where the chief writes.
        damaged: The names of checkpoints that are to go once there is a new one.
    """

    def __init__(self, path: Path, stage: int, keep: int) -> None:
        self.work, self._stage, self._keep = path, stage, keep
        self.damaged: set[str] = set()
        self._lock = FolderLock(path)

    def acquire(self) -> None:
        try:
            self.work.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot create {self.work}: {error.strerror}; choose another run folder") from None
        was_ours = (orders := supervision.orders()) and self._lock.break_if_held_by(orders.former_chiefs)
        self._lock.acquire()
        if was_ours:
            # A former chief that is only cut off may write a few more lines. They go to the file that it has open.
            with contextlib.suppress(OSError), atomic.replacing(self.work / run_layout.RECORDS) as partial:
                shutil.copyfile(self.work / run_layout.RECORDS, partial)

    def checkpoints(self, stage: int) -> Sequence[Location]:
        return run_layout.checkpoints(self.work, stage)

    def require_held(self) -> None:
        self._lock.require_held()

    def adopt(self, checkpoint: Path) -> None:
        """Keep a checkpoint that has just been written, in place of older ones."""
        damaged, self.damaged = self.damaged - {checkpoint.name}, set()
        names = [path.name for path in self.checkpoints(self._stage)]
        for name in run_layout.outdated(names, damaged, self._keep):
            checkpoint.with_name(name).unlink(missing_ok=True)

    def flush(self) -> None:
        """What has been written is already in its place."""

    def release(self, seconds: float) -> None:
        self._lock.release()
