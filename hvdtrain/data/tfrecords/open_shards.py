"""Keeping shards open, since opening a file is slow on a cluster's file system and a batch draws on all shards."""

import contextlib
import fcntl
import os
import resource
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

from hvdtrain.files.locations import Location
from hvdtrain.runtime import notices

# `select` works only on descriptors below this, so they are left to the rest of the process.
_SELECTABLE = 1024
# The limit is raised by this many descriptors for each shard, which leaves room for other inputs, such as validation.
_ROOM = 4


class OpenShards:
    """Opens each local shard when it is first read. Several threads may use it at once."""

    def __init__(self, paths: Sequence[Location]) -> None:
        self._paths = paths
        self._kept: dict[int, int] = {}  # descriptors, by the number of their shard
        weakref.finalize(self, _close, self._kept)
        count = sum(isinstance(path, Path) for path in paths)
        limit = _raise_limit(_SELECTABLE + _ROOM * count)
        first = min(_SELECTABLE, limit // 2)
        # All inputs keep their shards within these numbers, so that together they cannot use up the limit.
        self._numbers = range(first, limit - (limit - first) // 4)
        if len(self._numbers) < count:
            notices.warn_once(
                f"a rank may have only {limit} files open, so at most {len(self._numbers)} of the {count} shards "
                "stay open and the others are opened for each record; raise `ulimit -Hn`, or write fewer shards"
            )

    def read(self, shard: int, start: int, end: int) -> bytes:
        if not isinstance(path := self._paths[shard], Path):
            return path.read_range(start, end)
        with self._descriptor(shard, path) as descriptor:
            return os.pread(descriptor, end - start, start)

    @contextlib.contextmanager
    def _descriptor(self, shard: int, path: Path) -> Iterator[int]:
        if (kept := self._kept.get(shard)) is not None:
            yield kept
            return
        opened = os.open(path, os.O_RDONLY)
        try:
            self._keep(shard, opened)
            yield opened
        finally:
            os.close(opened)

    def _keep(self, shard: int, opened: int) -> None:
        with contextlib.suppress(OSError):
            copy = fcntl.fcntl(opened, fcntl.F_DUPFD_CLOEXEC, self._numbers.start)
            # Another thread may have opened the same shard meanwhile.
            if copy not in self._numbers or self._kept.setdefault(shard, copy) != copy:
                os.close(copy)


def _raise_limit(wanted: int) -> int:
    """Raise the soft limit on open files towards `wanted`, as far as the hard limit allows, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < (allowed := min(wanted, hard)):
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
            return allowed
    return soft


def _close(descriptors: dict[int, int]) -> None:
    for descriptor in descriptors.values():
        os.close(descriptor)
