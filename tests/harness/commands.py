"""The `hvdtrain` command's work, done on ranks that are already running."""

import argparse

from hvdtrain.cli import main
from tests.harness.rank_server import SEED


def run(world, *words):
    """Training commands get the seed of the shared ranks."""
    words = [*map(str, words), *(["--seed", str(SEED)] if "train" in words else [])]
    arguments = main._parser().parse_args(words, argparse.Namespace(words=words))
    arguments.handler(arguments)
