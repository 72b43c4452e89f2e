"""Naming the calls of a script, so that after a restart each finds its own snapshot and no other's."""

import os
import traceback
from collections import deque
from pathlib import Path

from hvdtrain.files import run_layout
from hvdtrain.files.locations import Location
from hvdtrain.runtime import control, notices, supervision
from hvdtrain.storage.run_folder import RunFolder
from hvdtrain.storage.snapshots import Snapshots

# The run folders have the calls that finished before these.
_FINISHED_KEPT = 4


class SnapshotNames:
    """A call is known by its run folder and stage, or else by its place in the script.

    Neither tells one turn of a loop from the next, and a restarted script may skip the turns that it has done. So only
    the first call with a name has snapshots, and only until the second begins. With no folder, they end with the call.
    """

    def __init__(self) -> None:
        self._opened: dict[str, Snapshots] = {}
        self._finished: deque[Snapshots] = deque()

    def open(self, folder: RunFolder | None, stage: int) -> Snapshots | None:
        """None if the job does not restart itself, or the call cannot be named. Every rank must call."""
        if (orders := supervision.orders()) is None:
            return None
        stack = [(frame.f_code.co_name, line) for frame, line in traceback.walk_stack(None)]
        own = f"{_whole_name(folder.path)} {stage}" if folder else repr(stack)
        if (name := control.broadcast("the start of training", own)) in self._opened:
            self._opened[name].discard()
            notices.warn_once(
                "this script trains in a loop, and only its first turn has snapshots to restart from; "
                "give each turn a run_dir of its own"
            )
            return None
        self._opened[name] = Snapshots(orders, name, folder.work / run_layout.RECORDS if folder else None)
        return self._opened[name]

    def finish(self, snapshots: Snapshots, *, has_folder: bool) -> None:
        if not has_folder:
            return snapshots.discard()
        self._finished.append(snapshots)
        if len(self._finished) > _FINISHED_KEPT:
            self._finished.popleft().discard()


def _whole_name(path: Location) -> str:
    return os.path.abspath(path) if isinstance(path, Path) else str(path)  # noqa: PTH100
