"""`hvd.keras`, which has the same names as `hvd`."""

from typing import Any

from hvdtrain import compat

__all__ = compat.__all__


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(compat, name)


def __dir__() -> list[str]:
    return list(__all__)
