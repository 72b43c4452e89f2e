"""Flags from settings classes, so that a default and its help stand once."""

import argparse
import dataclasses
import typing
from pathlib import Path
from typing import Any, NoReturn, TypeVar

T = TypeVar("T")


class Parser(argparse.ArgumentParser):
    """Takes `_` for `-` in a flag, and reports a mistake in one line."""

    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def flag(self, *names: str, **options: Any) -> None:
        action = self.add_argument(*names, **options)
        for name in names:
            if name.startswith("--"):
                self._option_string_actions["--" + name[2:].replace("-", "_")] = action

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}; see {self.prog} --help\n")


def path(text: str) -> Path:
    # A shell leaves the tilde of --data=~/mnist as it is.
    return Path(text).expanduser()


def rank_count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of ranks, 1 or more")
    return int(text)


def add_settings(parser: Parser, settings: Any) -> None:
    hints = typing.get_type_hints(settings)
    for field in dataclasses.fields(settings):
        kind = next(iter(typing.get_args(hints[field.name])), hints[field.name])
        default = "" if field.default is None else f" (default: {field.default})"
        parser.flag(
            "--" + field.name.replace("_", "-"),
            type=path if kind is Path else kind,
            default=field.default,
            metavar={Path: "PATH", int: "N", float: "X"}.get(kind),
            help=field.metadata["help"] + default,
        )


def read_settings(arguments: argparse.Namespace, settings: type[T]) -> T:
    return settings(**{name: getattr(arguments, name) for name in typing.get_type_hints(settings)})
