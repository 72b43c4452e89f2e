"""Data-parallel training for TensorFlow and Keras 3 on Horovod and MPI.

Names load on first use, so that importing the package does not import TensorFlow.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from hvdtrain.parallel.batch_norm import sync_batch_norm as sync_batch_norm
    from hvdtrain.parallel.broadcast import broadcast_variables as broadcast_variables
    from hvdtrain.parallel.crossing import gather as gather
    from hvdtrain.parallel.join import init as init
    from hvdtrain.parallel.micro_batches import micro_batched as micro_batched
    from hvdtrain.parallel.optimizer import DistributedOptimizer as DistributedOptimizer
    from hvdtrain.runtime.control import on_chief as on_chief
    from hvdtrain.runtime.errors import InputError as InputError
    from hvdtrain.runtime.world import World as World
    from hvdtrain.training.batch import Batch as Batch
    from hvdtrain.training.evaluate import evaluate as evaluate
    from hvdtrain.training.fit import fit as fit
    from hvdtrain.training.load_weights import load_weights as load_weights
    from hvdtrain.training.loop import Loop as Loop
    from hvdtrain.training.predict import predict as predict
    from hvdtrain.training.tfrecords import TFRecords as TFRecords

_HOMES = {
    "Batch": "training.batch",
    "DistributedOptimizer": "parallel.optimizer",
    "InputError": "runtime.errors",
    "Loop": "training.loop",
    "TFRecords": "training.tfrecords",
    "World": "runtime.world",
    "broadcast_variables": "parallel.broadcast",
    "evaluate": "training.evaluate",
    "fit": "training.fit",
    "gather": "parallel.crossing",
    "init": "parallel.join",
    "load_weights": "training.load_weights",
    "micro_batched": "parallel.micro_batches",
    "on_chief": "runtime.control",
    "predict": "training.predict",
    "sync_batch_norm": "parallel.batch_norm",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'hvdtrain' has no attribute {name!r}")
    return getattr(importlib.import_module(f"hvdtrain.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
