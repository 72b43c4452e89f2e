"""Checking an argument that counts something, such as `epochs` or `batch_size`."""

import numbers

from hvdtrain.errors import InputError


def require_count(name: str, value: object, least: int = 1) -> None:
    """Refuse anything but None or a whole number that is at least `least`."""
    if value is not None and not (isinstance(value, numbers.Integral) and int(value) >= least):
        raise InputError(f"{name} is {value!r}; give a whole number, {least} or more")


def in_whole_groups(steps: int | None, group_size: int) -> int | None:
    """How many steps Keras takes when it is asked for `steps`, with a `steps_per_execution` of `group_size`."""
    return steps and -(-steps // group_size) * group_size
