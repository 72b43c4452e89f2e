"""The local folders that stand in for remote run folders while a run uses them.

A file that is written there is uploaded in the background, so an outage does not hold up its writer.
"""

from pathlib import Path

from hvdtrain.files.locations import Location
from hvdtrain.files.remote import RemotePath


class _WorkingCopies:
    def __init__(self) -> None:
        self._folders: dict[Path, RemotePath] = {}

    def add(self, local: Path, remote: RemotePath) -> None:
        self._folders[local] = remote

    def remove(self, local: Path) -> None:
        self._folders.pop(local, None)

    def find(self, path: Location) -> Location:
        """Where to write `path`. That is `path` itself, unless it lies in a remote folder that a run is using."""
        for local, remote in list(self._folders.items()):
            if isinstance(path, RemotePath) and (inner := path.below(remote)):
                return local / inner
        return path


_copies = _WorkingCopies()
add = _copies.add
remove = _copies.remove
find = _copies.find


def to_change(path: Location) -> Path:
    """A local file that has the content of `path`, if there is any. `path` must be local, or have a working copy."""
    local = find(path)
    assert isinstance(local, Path), f"no run is using the folder of {path}"
    if isinstance(path, RemotePath) and not local.exists() and path.is_file():
        path.download(local)
    return local
