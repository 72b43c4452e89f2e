"""Keeping a second job out of a run folder, on any file system.

The lock is a file that its holder touches every second. `flock` would not do: many cluster file systems
lack it, or honour it only within a node.
"""

import contextlib
import os
import threading
import time
from collections.abc import Iterable
from pathlib import Path

import filelock

from hvdtrain.errors import InputError
from hvdtrain.files.locations import Location
from hvdtrain.runtime import notices

# Jobs of different releases may use the same folder, and all must agree on this, so it must not change.
_LEASE_SECONDS = 20.0
_HEARTBEAT_SECONDS = 1.0
_TRY_SECONDS = 0.3

# A host and a process, if they are known.
Holder = tuple[str, int] | None


def _named(holder: Holder) -> str:
    return f" (process {holder[1]} on {holder[0]})" if holder else ""


def in_use(folder: Location, holder: Holder) -> InputError:
    return InputError(
        f"{folder} is in use by another job{_named(holder)}; wait for it to end, or choose another run folder"
    )


def waiting(folder: Location, holder: Holder, seconds: float) -> str:
    return f"Waiting up to {seconds:.0f} s to see that the job{_named(holder)} which locked {folder} is dead"


def taken_over(folder: Location, holder: Holder) -> InputError:
    return InputError(f"another job{_named(holder)} took over {folder} while this one was held up; let that one finish")


def unwritable(folder: Location, error: OSError) -> InputError:
    return InputError(f"cannot write to {folder}: {error.strerror}; mend that, or choose another run folder")


class FolderLock:
    def __init__(self, folder: Path) -> None:
        self._folder, self._path = folder, folder.absolute() / "lock"
        self._lease = filelock.SoftFileLease(
            self._path, lease_duration=_LEASE_SECONDS, heartbeat_interval=_HEARTBEAT_SECONDS, thread_local=False
        )
        self._checking, self._next_check, self._lost = threading.Lock(), 0.0, False

    def acquire(self) -> None:
        """A dead job's lock is taken at once if it ran on this host, and otherwise when its lease has expired."""
        started, first_beat, announced = time.monotonic(), self._heartbeat(), False
        while not self._try_acquire():
            waited, beat = time.monotonic() - started, self._heartbeat()
            if (first_beat and beat and beat != first_beat) or waited > 2 * _LEASE_SECONDS:
                raise in_use(self._folder, self._owner())
            first_beat = first_beat or beat
            if waited > _LEASE_SECONDS:
                self._remove_if_empty()
            if waited > 3 * _HEARTBEAT_SECONDS and not announced:
                announced = True
                notices.say(waiting(self._folder, self._owner(), _LEASE_SECONDS))

    def break_if_held_by(self, processes: Iterable[tuple[str, int]]) -> bool:
        """Remove the lock of one of these hosts and processes. Should that one still run, it stops on seeing this."""
        with contextlib.suppress(OSError):
            if self._owner() in [(host, pid) for host, pid in processes]:
                self._path.unlink()
                return True
        return False

    def _try_acquire(self) -> bool:
        try:
            self._lease.acquire(timeout=_TRY_SECONDS)
        except filelock.Timeout:
            return False
        except OSError as error:
            raise unwritable(self._folder, error) from None
        return True

    def _remove_if_empty(self) -> None:
        """A crash or a full disk can leave the lock file empty, and filelock would treat that as held for ever."""
        with contextlib.suppress(OSError):
            if self._path.stat().st_size == 0:
                self._path.unlink()

    def _heartbeat(self) -> int | None:
        # NFS caches a file's modification time, and refreshes it only when the file is opened.
        with contextlib.suppress(OSError), self._path.open("rb") as file:
            return os.fstat(file.fileno()).st_mtime_ns
        return None

    def _owner(self) -> Holder:
        # In a container, filelock adds its namespace to the host's name.
        return (owner.hostname.partition("?")[0], owner.pid) if (owner := self._lease.owner) else None

    def require_held(self) -> None:
        """Raise if another job has taken the lock. Reads the file at most once a second, so any step may call it."""
        with self._checking:
            if self._lease.is_locked and time.monotonic() >= self._next_check:
                self._next_check = time.monotonic() + _HEARTBEAT_SECONDS
                self._lost = not self._is_ours() and not self._reacquire()
        if self._lost:
            raise taken_over(self._folder, self._owner())

    def _is_ours(self) -> bool:
        owner = self._lease.owner
        return owner is not None and owner.token == self._lease.token and self._lease.compromise is None

    def _reacquire(self) -> bool:
        # The lock may still be free: someone may have deleted the file, or the file system may have been unreachable.
        self.release()
        return self._try_acquire()

    def release(self) -> None:
        with contextlib.suppress(OSError):
            self._lease.release(force=True)
