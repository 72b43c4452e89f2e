"""What Horovod has and this package lacks, with what to use instead."""

from typing import NoReturn

from hvdtrain.errors import InputError

SESSIONS = "run eagerly or in tf.function, with a Keras optimizer and hvd.broadcast_variables"

_ALTERNATIVES = {
    "BroadcastGlobalVariablesHook broadcast_global_variables": (
        "use hvd.broadcast_variables(model.variables, 0) or hvd.callbacks.BroadcastGlobalVariablesCallback(0)"
    ),
    "broadcast_object_fn": "call hvd.broadcast_object, without a session",
    "LocalGradientAggregationHelper": "give hvd.DistributedOptimizer backward_passes_per_step",
    "spark ray": "start the script with `hvdtrain run -np N`, mpirun or srun",
    "data": "give each rank a shard with tf.data.Dataset.shard, or pass the data to hvdtrain.fit",
    "handle_average_backwards_compatibility": "pass op=hvd.Average or op=hvd.Sum",
    "check_num_rank_power_of_2": "remove the check, which op=hvd.Adasum makes by itself",
}
_BY_NAME = {name: alternative for names, alternative in _ALTERNATIVES.items() for name in names.split()}


class Unsupported(InputError, NotImplementedError):
    """Horovod raises `NotImplementedError` for what it lacks itself, and scripts catch that."""


def refuse(what: str, alternative: str) -> NoReturn:
    raise Unsupported(f"hvdtrain.compat does not support {what}; {alternative}")


def refuse_name(name: str) -> None:
    """Raise if Horovod has this name. Not an `AttributeError`, whose message `from ... import` would drop."""
    if name in _BY_NAME:
        refuse(f"Horovod's {name}", _BY_NAME[name])
