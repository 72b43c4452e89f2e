"""Starting a command on several ranks of this machine."""

import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from hvdtrain.runtime import environment, horovod_build, mpi_library, supervisor


def command(ranks: int, program: Sequence[str]) -> list[str]:
    """The `mpirun` command line that runs `program` on `ranks` ranks."""
    options = []
    if mpi_library.loaded_release().startswith("Open MPI"):
        # Ranks share out the cores themselves; Open MPI would bind each to one.
        options = ["--bind-to", "none", "--map-by", "slot", "--oversubscribe"]
        if os.geteuid() == 0:
            options.append("--allow-run-as-root")
        for name in environment.forwarded_names():
            options += ["-x", name]
    return [str(mpi_library.launcher()), "-np", str(ranks), *options, *program]


def run(ranks: int, program: Sequence[str]) -> NoReturn:
    """Run `program` on `ranks` ranks, and exit with the status of the job."""
    environment.stall_seconds()
    horovod_build.ensure()
    arguments = command(ranks, program)
    sys.stdout.flush()
    sys.stderr.flush()
    sys.exit(supervisor.run(arguments, environment.for_ranks()))
