"""Horovod's interface for TensorFlow 2 and Keras, on Keras 3: `import hvdtrain.compat as hvd`.

Names load on first use, so that `init` can make its settings before TensorFlow is imported.
"""

import importlib
from typing import Any

from hvdtrain.compat import refusals

_NAMES = {
    "batch_norm": "SyncBatchNormalization",
    "build": "ccl_built cuda_built ddl_built gloo_built mpi_built nccl_built rocm_built",
    "choices": "Adasum Average Compression Max Min Product Sum",
    "job": "cross_rank cross_size gloo_enabled is_homogeneous is_initialized local_rank local_size mpi_enabled "
    "mpi_threads_supported rank shutdown size",
    "job_ops": "local_rank_op local_size_op process_set_included_op rank_op size_op",
    "optimizer": "DistributedOptimizer PartialDistributedOptimizer",
    "process_sets": "ProcessSet add_process_set global_process_set remove_process_set",
    "running": "run",
    "saving": "load_model",
    "startup": "init",
    "state": "allgather_object broadcast_ broadcast_object broadcast_variables",
    "tape": "DistributedGradientTape PartialDistributedGradientTape",
    "tensors": "allgather allreduce alltoall broadcast grouped_allgather grouped_allreduce grouped_reducescatter "
    "join reducescatter",
    "timeline": "start_timeline stop_timeline",
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names.split()}

__all__ = sorted([*_HOMES, "callbacks", "elastic"])


def __getattr__(name: str) -> Any:
    if name in ("callbacks", "elastic", "keras"):
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    refusals.refuse_name(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "keras"]
