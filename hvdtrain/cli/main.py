"""The `hvdtrain` command. Each command imports what it needs only when it runs."""

import argparse
import importlib
import importlib.metadata
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import hvdtrain
from hvdtrain.cli import flags
from hvdtrain.runtime import environment, horovod_build, launch
from hvdtrain.runtime.errors import Explained, InputError, one_line
from hvdtrain.runtime.watch import guard
from hvdtrain.workloads.mnist.settings import MnistSettings


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    arguments = _parser().parse_args(words, argparse.Namespace(words=words))
    try:
        arguments.handler(arguments)
    except (Explained, KeyboardInterrupt) as error:
        if guard.ends_job_on_error():
            # The other ranks must be ended too, which is the work of the exception hook.
            raise
        if isinstance(error, KeyboardInterrupt):
            return 130
        print(one_line(error), file=sys.stderr)
        return 1
    return 0


def _parser() -> flags.Parser:
    parser = flags.Parser(prog="hvdtrain", description="Data-parallel training for TensorFlow and Keras 3.")
    parser.flag("--version", action="version", version=f"hvdtrain {importlib.metadata.version('hvdtrain')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, job: str, **defaults: Any) -> flags.Parser:
        added = commands.add_parser(name, help=job, description=job[0].upper() + job[1:] + ".")
        added.set_defaults(**defaults)
        return added

    mnist = command(
        "mnist",
        "train a convolutional network on MNIST",
        handler=_train,
        settings=MnistSettings,
        workload="mnist",
    )
    mnist.flag("-np", "--num-gpus", dest="ranks", type=flags.rank_count, metavar="N", help="the number of ranks")
    flags.add_settings(mnist, MnistSettings)

    run = command("run", "start a Python script on several ranks of this machine", handler=_run)
    run.flag("-np", dest="ranks", type=flags.rank_count, required=True, metavar="N", help="the number of ranks")
    run.add_argument("program", nargs=argparse.REMAINDER, metavar="SCRIPT ...", help="the script and its arguments")

    plot = command("plot", "draw the loss and accuracy of runs", handler=_plot)
    plot.add_argument("runs", nargs="+", type=flags.path, metavar="RUN", help="a run folder or a .data file")
    plot.flag("-o", "--output", type=flags.path, default="plot.png", metavar="PATH", help="default: %(default)s")

    setup = command("setup", "build Horovod for the installed TensorFlow and MPI", handler=_setup)
    setup.flag("--force", action="store_true", help="build again, even if the build fits")
    return parser


def _train(arguments: argparse.Namespace) -> None:
    settings = flags.read_settings(arguments, arguments.settings)
    if environment.launch() is None and (arguments.ranks or 1) > 1:
        # A fault found here is one line at once. In a rank it comes later, under the launcher's banners.
        importlib.import_module(f"hvdtrain.workloads.{arguments.workload}.data").check(settings)
        launch.run(arguments.ranks, [sys.executable, "-m", "hvdtrain", *arguments.words])
    # Before the workload is imported, and TensorFlow with it.
    size = hvdtrain.init(settings.seed).size
    if arguments.ranks not in (None, size):
        raise InputError(f"-np is {arguments.ranks}, but the launcher started {size} ranks; leave out -np")
    importlib.import_module(f"hvdtrain.workloads.{arguments.workload}.train").train(settings)


def _run(arguments: argparse.Namespace) -> None:
    program = arguments.program[arguments.program[:1] == ["--"] :]
    if not program:
        raise InputError("no script was given; write `hvdtrain run -np N script.py`")
    if environment.launch() is not None:
        raise InputError("this process is already a rank of a job; start the script with python, not hvdtrain run")
    if Path(program[0]).name.startswith("python") and not program[0].endswith(".py"):
        # The form that mpirun and horovodrun take.
        program = program[1:]
    elif not Path(program[0]).is_file():
        raise InputError(f"{program[0]} is not a file; give the path of a Python script")
    launch.run(arguments.ranks, [sys.executable, *program])


def _plot(arguments: argparse.Namespace) -> None:
    from hvdtrain.tools.plot import plot

    plot(arguments.runs, arguments.output)
    print(f"Wrote {arguments.output}")


def _setup(arguments: argparse.Namespace) -> None:
    print(horovod_build.setup(force=arguments.force))
