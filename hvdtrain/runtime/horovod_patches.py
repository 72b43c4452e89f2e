"""The Horovod release we build, and the edits that make it build and run today."""

from dataclasses import dataclass
from pathlib import Path

from hvdtrain.runtime.errors import SetupError

VERSION = "0.28.1"
SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"

# Raise this with every change below, so that earlier builds are made again.
REVISION = 5

# The name of each of our collectives ends in this.
NAME_END = "_of_hvdtrain"


@dataclass(frozen=True)
class Patch:
    file: str
    old: str
    new: str
    places: int = 1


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

_COMMON = "namespace horovod {\nnamespace common {\n"
_COUNTER = 'extern "C" std::atomic<int64_t> horovod_tensors_{};\n'
_COUNTERS = "#include <atomic>\n" + _COUNTER.format("started") + _COUNTER.format("finished")
_BELL = """#include <condition_variable>
#include <mutex>
struct Bell {
  std::mutex mutex;
  std::condition_variable rung;
  void Ring() { { std::lock_guard<std::mutex> guard(mutex); } rung.notify_one(); }
};
// Never destroyed, since the thread that waits for it may outlive static objects.
inline Bell& TheBell() { static Bell* bell = new Bell; return *bell; }
"""
_SLEEP = """  if (sleep_duration > std::chrono::steady_clock::duration::zero()) {
    std::this_thread::sleep_for(sleep_duration);
  }
  state.last_cycle_start"""
_SLEEP_UNTIL_NEEDED = """  {
    static int64_t seen = 0;
    if (horovod_tensors_started == horovod_tensors_finished) sleep_duration = std::chrono::milliseconds(200);
    std::unique_lock<std::mutex> lock(TheBell().mutex);
    TheBell().rung.wait_for(lock, sleep_duration, [&] { return horovod_tensors_started != seen || state.shut_down; });
    seen = horovod_tensors_started;
  }
  state.last_cycle_start"""
_SAME_TYPE = "response.tensor_type() == new_response.tensor_type() &&\n            tensor_size + new_tensor_size"

PATCHES: tuple[Patch, ...] = (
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
    # Horovod keeps what follows a name's last slash, and TensorFlow appends slashes when it inlines nested loops.
    Patch(
        "horovod/tensorflow/mpi_ops.cc",
        "auto node_name = name();",
        f'auto node_name = name(); if (auto at = node_name.find("{NAME_END}"); at != std::string::npos) '
        f"node_name.resize(at + {len(NAME_END)});",
        places=8,
    ),
    # What shares a message must not depend on timing: from three ranks on, it decides the order of each sum.
    Patch(
        "horovod/common/controller.cc",
        _SAME_TYPE,
        "(!state.disable_group_fusion ||"
        f" group_table_.GetGroupIDFromTensorName(new_response.tensor_names()[0]) != NULL_GROUP_ID) && {_SAME_TYPE}",
    ),
    # Two counters tell the watchdog whether this rank waits for the others, or they for it.
    Patch(
        "horovod/common/common.cc",
        _COMMON,
        f"{_COUNTERS}std::atomic<int64_t> horovod_tensors_started{{0}}, horovod_tensors_finished{{0}};\n{_COMMON}",
    ),
    Patch("horovod/common/common.cc", "callback(status);", "++horovod_tensors_finished; callback(status);"),
    Patch("horovod/common/tensor_queue.h", _COMMON, _COUNTERS + _COMMON),
    *(
        Patch("horovod/common/tensor_queue.cc", queued, f"++horovod_tensors_started; {queued}")
        for queued in (
            "message_queue_.push(std::move(message));\n  return",
            "message_queue_.push(std::move(messages[i]));",
        )
    ),
    # Horovod's thread polls the other ranks every millisecond, on a core that trains, and a tensor waits for the next
    # poll. Nothing can finish without this rank's tensor, so the thread may sleep until it has one, and start at once.
    Patch("horovod/common/tensor_queue.h", _COMMON, _BELL + _COMMON),
    Patch("horovod/common/operations.cc", _SLEEP, _SLEEP_UNTIL_NEEDED),
    *(
        Patch(f"horovod/common/{file}", event, f"{event} TheBell().Ring();")
        for file, event in (
            ("tensor_queue.cc", "++horovod_tensors_started; message_queue_.push(std::move(message));"),
            ("tensor_queue.cc", "message_queue_.push(std::move(messages[i]));\n  }"),
            ("operations.cc", "timeline.Shutdown();\n    horovod_global.shut_down = true;"),
        )
    ),
    # So that a timeline can be begun at any step, and its writer does not spin on a core that trains.
    Patch("horovod/common/operations.cc", "should_enable_timeline = false;", "should_enable_timeline = true;"),
    Patch(
        "horovod/common/timeline.cc",
        "std::this_thread::yield();",
        "std::this_thread::sleep_for(std::chrono::milliseconds(10));",
    ),
)


FOR_NCCL = (
    # TensorFlow has moved the header of its streams, and dropped the function that unwrapped them.
    Patch(
        "horovod/tensorflow/mpi_ops.cc",
        '#include "tensorflow/compiler/xla/stream_executor/stream.h"',
        '#include "xla/stream_executor/stream.h"\n'
        "static GpuStreamHandle CudaStreamOf(stream_executor::Stream* stream) {\n"
        "  return static_cast<GpuStreamHandle>(stream->platform_specific_handle().stream);\n"
        "}",
    ),
    Patch("horovod/tensorflow/mpi_ops.cc", "stream_executor::gpu::AsGpuStreamValue(", "CudaStreamOf(", places=12),
    # CUDA 13's headers need C++17.
    Patch("horovod/common/ops/cuda/CMakeLists.txt", "set(CMAKE_CUDA_STANDARD 11)", "set(CMAKE_CUDA_STANDARD 17)"),
    # NVIDIA's wheel has the library under its versioned name only.
    Patch("cmake/Modules/FindNCCL.cmake", 'set(NCCL_LIBNAME "nccl")', 'set(NCCL_LIBNAME "libnccl.so.2")'),
)


def apply(source: Path, patches: tuple[Patch, ...]) -> None:
    for patch in patches:
        path = source / patch.file
        text = path.read_text()
        if text.count(patch.old) != patch.places:
            raise SetupError(f"{path} is not as in Horovod {VERSION}; run `hvdtrain setup` again")
        path.write_text(text.replace(patch.old, patch.new))
