"""Telling a URL from a local path."""

import os
import re
from pathlib import Path
from typing import TypeAlias

from hvdtrain.files import urls
from hvdtrain.files.remote import RemotePath

Location: TypeAlias = Path | RemotePath


def of(given: str | os.PathLike[str] | RemotePath) -> Location:
    """No driver is imported, and no request is made."""
    if isinstance(given, RemotePath):
        return given
    text = _with_both_slashes(os.fspath(given))
    if not urls.is_url(text):
        return Path(text)
    if local := re.fullmatch(r"(?:file|local)://(.*)", text, re.DOTALL):
        return Path(local[1])
    return RemotePath(urls.links(text))


def _with_both_slashes(text: str) -> str:
    """`Path("s3://bucket")` has lost one."""
    if found := re.match(r"(\w{2,}):/(?!/)", text):
        import fsspec

        if found[1] in set(fsspec.available_protocols()) - {"data", "file", "local"}:
            return text.replace(":/", "://", 1)
    return text
