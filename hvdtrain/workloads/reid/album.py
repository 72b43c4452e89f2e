"""The images of a list, in a folder or a zip file."""

import functools
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from hvdtrain import InputError
from hvdtrain.workloads import images
from hvdtrain.workloads.reid.lists import ImageList

_MISSING_SHOWN = 20
_ROWS_TRIED = 50


@dataclass(frozen=True)
class Album:
    listed: ImageList
    root: Path

    def has(self, index: int) -> bool:
        name = self.listed.paths[index]
        try:
            return name in _archive(self.root)[1] if self.root.is_file() else (self.root / name).is_file()
        except (OSError, ValueError):
            return False

    def require_whole(self) -> None:
        missing = [index for index in range(len(self.listed)) if not self.has(index)]
        if missing:
            rows = [f"line {self.listed.lines[i]}: {self.listed.paths[i]}" for i in missing[:_MISSING_SHOWN]]
            rest = missing[_MISSING_SHOWN:]
            rows += [f"and {len(rest):,} more, up to line {self.listed.lines[rest[-1]]}"] if rest else []
            raise InputError(
                f"{len(missing):,} of the {len(self.listed):,} images of {self.listed.source} are not in {self.root}; "
                "mend these lines, or give another --image-root" + "".join(f"\n  {row}" for row in rows)
            )

    def image(self, index: int, size: tuple[int, int] | None = None) -> np.ndarray:
        """uint8 RGB of shape (*size, 3), or of its own size."""
        name = self.listed.paths[index]
        try:
            if self.root.is_file():
                archive, members = _archive(self.root)
                image = images.decode(archive.read(members[name]))
            else:
                image = images.decode((self.root / name).read_bytes())
        except (OSError, RuntimeError, zipfile.BadZipFile, zlib.error, images.Undecodable) as error:
            raise InputError(
                f"cannot read the image {self.root / name}, line {self.listed.lines[index]} of {self.listed.source} "
                f"({getattr(error, 'strerror', None) or error}); replace the file"
            ) from None
        return images.resized(image, *size) if size else np.asarray(image)


def find(listed: ImageList, root: Path | None, likely: Path | None = None) -> Album:
    """The images under `root`. Without one, in the list's folder, its `images` or `images.zip`, or in `likely`."""
    if root is not None:
        if not root.is_dir() and not zipfile.is_zipfile(root):
            raise InputError(f"{root} is neither a folder nor a zip file; check --image-root")
        return Album(listed, root)
    beside = listed.source.parent
    albums = [Album(listed, place) for place in (beside, beside / "images", beside / "images.zip", likely) if place]
    return max(albums, key=lambda album: sum(map(album.has, range(min(len(listed), _ROWS_TRIED)))))


@functools.cache
def _archive(path: Path) -> tuple[zipfile.ZipFile, dict[str, str]]:
    """The open file and its members, by their names and by those without the folder that encloses them."""
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile as error:
        raise OSError(f"{path}: {error}") from None
    names = archive.namelist()
    return archive, {name.partition("/")[2]: name for name in names} | {name: name for name in names}
