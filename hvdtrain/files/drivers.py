"""Finding fsspec's driver for a URL, and turning whatever it raises into one kind of error without credentials."""

import contextlib
import errno
from collections.abc import Iterator, Sequence
from typing import Any
from urllib.parse import unquote

from hvdtrain.errors import InputError
from hvdtrain.files import urls
from hvdtrain.files.urls import Link

# The package of each driver that is an extra of ours, and that extra.
_EXTRAS = {
    **dict.fromkeys(urls.S3, ("s3fs", "s3")),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gcs")),
    **dict.fromkeys(("abfs", "abfss", "az"), ("adlfs", "azure")),
}
# These have no folders, and show a file only once all of it has arrived.
OBJECT_STORES = frozenset(_EXTRAS)
# How many requests a process may have under way.
CONNECTIONS = 32
_REASON_LENGTH = 300


class RemoteError(OSError, InputError):
    """Code that handles the errors of a disk handles this too. Where none does, it reaches the user as one line."""

    def __str__(self) -> str:
        return f"cannot use {self.filename}: {self.strerror}; check the URL, the credentials and the network"

    @property
    def may_pass(self) -> bool:
        return self.errno == errno.EIO

    @property
    def is_damage(self) -> bool:
        """Whether what was read differs from the checksum that the storage keeps."""
        return self.errno == errno.EBADMSG


def connect(links: Sequence[Link]) -> tuple[Any, str]:
    """The file system, which fsspec keeps for the next call, and the path within it."""
    import fsspec

    options: dict[str, Any] = {}
    parts = []
    for link in links:
        _require_driver(link.protocol, links)
        if link.protocol in urls.S3:
            options[link.protocol], link = _s3_options(link), link._replace(login="")
        parts.append(str(link._replace(login=link.login.replace("/", "%2F"))))
    files, path = fsspec.url_to_fs("::".join(parts), **options)
    return files, path


def _s3_options(link: Link) -> dict[str, Any]:
    import fsspec.config

    configured = fsspec.config.conf.get(link.protocol, {}).get("config_kwargs", {})
    options = {"use_listings_cache": False, "config_kwargs": {"max_pool_connections": CONNECTIONS} | configured}
    # s3fs would take a login for a part of the bucket's name.
    key, _, secret = link.login.partition(":")
    return options | ({"key": unquote(key), "secret": unquote(secret)} if link.login else {})


def _require_driver(protocol: str, links: Sequence[Link]) -> None:
    import fsspec

    try:
        fsspec.get_filesystem_class(protocol)
    except ValueError:
        raise InputError(
            f"{shown(links)} names the protocol {protocol!r}, which fsspec does not know; check its spelling, "
            "or install a driver for it"
        ) from None
    except ImportError as error:
        fix = str(error)
        if protocol in _EXTRAS:
            fix = "run `pip install {}`, or install hvdtrain with its extra [{}]".format(*_EXTRAS[protocol])
        raise InputError(f"{shown(links)} needs a driver that cannot be imported ({error.__cause__}); {fix}") from None


def shown(links: Sequence[Link]) -> str:
    *wrappers, last = (str(link.hidden()) for link in links)
    return "::".join([*(wrapper.removesuffix("://") for wrapper in wrappers), last])


@contextlib.contextmanager
def translating(links: Sequence[Link]) -> Iterator[None]:
    """Raise `FileNotFoundError` or `RemoteError`. Drivers pass on the exceptions of many libraries."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        name, reason = shown(links), _reason(error, links)
        if isinstance(error, FileNotFoundError):
            raise FileNotFoundError(errno.ENOENT, reason, name) from None
        raise RemoteError(_number(error), reason, name) from None


def _number(error: Exception) -> int:
    """EIO stands for any failure that may be an outage."""
    if isinstance(error, PermissionError | NotImplementedError) or type(error).__name__ == "NoCredentialsError":
        return errno.EACCES
    if type(error).__name__.endswith("ChecksumError"):
        return errno.EBADMSG
    return errno.ENOSPC if isinstance(error, OSError) and error.errno == errno.ENOSPC else errno.EIO


def _reason(error: Exception, links: Sequence[Link]) -> str:
    text = (isinstance(error, OSError) and error.strerror) or str(error)
    if isinstance(error, FileNotFoundError) and (
        " " not in text or any(link.path and link.path in text for link in links)
    ):
        return "No such file or directory"
    if isinstance(error, TimeoutError):
        return "the server did not answer in time"
    if isinstance(error, NotImplementedError):
        return "its driver cannot do that"
    for secret in sorted({secret for link in links for secret in link.secrets()}, key=len, reverse=True):
        text = text.replace(secret, urls.HIDDEN)
    return " ".join(urls.redacted(text).split())[:_REASON_LENGTH].rstrip(".") or type(error).__name__
