"""The Horovod release we build, and the edits that make it build and run today."""

from dataclasses import dataclass
from pathlib import Path

from hvdtrain.runtime.errors import SetupError

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"

# Raise this with every change below, so that earlier builds are made again.
REVISION = 3


@dataclass(frozen=True)
class Patch:
    file: str
    old: str
    new: str


# With these alone, Horovod behaves as published.
TO_BUILD = (
    # The XLA kernels include headers that TensorFlow no longer has. Our collectives stay outside XLA.
    Patch(
        "horovod/tensorflow/CMakeLists.txt",
        'list(APPEND TF_SOURCES "${PROJECT_SOURCE_DIR}/horovod/tensorflow/xla_mpi_ops.cc")',
        "",
    ),
    # Debugging information makes the build slow and large.
    Patch("CMakeLists.txt", "# MPI\n", 'string(APPEND CMAKE_CXX_FLAGS_RELWITHDEBINFO " -g0")\n# MPI\n'),
    # Python 3.12 has no distutils.
    Patch(
        "horovod/runner/js_run.py",
        "from distutils.spawn import find_executable",
        "from shutil import which as find_executable",
    ),
    # Open MPI 5 reads these options only with two dashes; Open MPI 4 takes either form.
    Patch(
        "horovod/runner/mpi_run.py",
        "['-bind-to none', '-map-by slot']",
        "['--bind-to none', '--map-by slot']",
    ),
)

_TAKE_INPUT = "auto tensor = context->input(0);"
_BEFORE_OUTPUT = """
    horovod::common::ReduceOp reduce_op = static_cast<horovod::common::ReduceOp>(reduce_op_);
    Tensor* output;
    OP_REQUIRES_OK_ASYNC(
        context, context->"""

PATCHES = (
    *TO_BUILD,
    # Otherwise TensorFlow may fold, merge or prune a collective on one rank, and the others wait for ever.
    *(
        Patch("horovod/tensorflow/mpi_ops.cc", f'REGISTER_OP("{name}")', f'REGISTER_OP("{name}").SetIsStateful()')
        for name in ("HorovodAllreduce", "HorovodGroupedAllreduce", "HorovodAllgather", "HorovodBroadcast")
    ),
    # A gradient that nothing else holds is summed where it lies. MPI would first copy it, at 3% of a step.
    Patch(
        "horovod/tensorflow/mpi_ops.cc",
        f"{_TAKE_INPUT}{_BEFORE_OUTPUT}allocate_output(0, tensor.shape(), &output), done);",
        f"{_BEFORE_OUTPUT}forward_input_or_allocate_output({{0}}, 0, context->input(0).shape(), &output), done);"
        f"\n{_TAKE_INPUT}",
    ),
)


def apply(source: Path) -> None:
    for patch in PATCHES:
        path = source / patch.file
        text = path.read_text()
        if text.count(patch.old) != 1:
            raise SetupError(f"{path} is not as in Horovod {VERSION}; run `hvdtrain setup` again")
        path.write_text(text.replace(patch.old, patch.new))
