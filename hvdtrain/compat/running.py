"""`horovod.run`."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

from hvdtrain.compat import refusals
from hvdtrain.errors import InputError
from hvdtrain.runtime.launch import hosts as host_lists
from hvdtrain.runtime.launch.functions.caller import count, run_as, slots_of
from hvdtrain.runtime.launch.request import COOLDOWN, Request

T = TypeVar("T")

_SSH = "set it for the hosts in ~/.ssh/config"
_INTERFACES = "name the interfaces in OMPI_MCA_btl_tcp_if_include and NCCL_SOCKET_IFNAME"


def run(
    func: Callable[..., T],
    args: Sequence[object] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[float] | None = None,
    hosts: str | None = None,
    hostfile: str | PathLike[str] | None = None,
    host_discovery_script: str | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | None = None,
    disable_cache: bool | None = None,
    output_filename: str | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: Sequence[str] | None = None,
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[T]:
    """`hvdtrain.run`, with the arguments of `horovod.run`. Returns each rank's result, or the first `min_num_proc`.

    MPI starts the ranks, so `use_gloo`, `use_mpi`, `start_timeout`, `disable_cache` and `verbose` change nothing.
    """
    for name, value, alternative in (
        ("ssh_port", ssh_port, _SSH),
        ("ssh_identity_file", ssh_identity_file, _SSH),
        ("output_filename", output_filename, "redirect sys.stdout inside the function, to a file for each rank"),
        ("mpi_args", mpi_args, "set MPI's options as environment variables, such as OMPI_MCA_btl"),
        ("network_interface", network_interface, _INTERFACES),
        ("network_interfaces", network_interfaces, _INTERFACES),
    ):
        if value:
            refusals.refuse(f"{name} in run", alternative)
    if hosts is not None and hostfile is not None:
        raise InputError("both hosts and hostfile were given; choose one")
    if use_gloo and use_mpi:
        raise InputError("both use_gloo and use_mpi were given; leave them out, as MPI is always used")
    ranks = _ranks("num_proc", num_proc, "np", np)
    least, most = (
        _ranks("min_num_proc", min_num_proc, "min_np", min_np),
        _ranks("max_num_proc", max_num_proc, "max_np", max_np),
    )
    listed = slots_of(hosts) if hostfile is None else host_lists.from_file(Path(hostfile))
    if least is None and host_discovery_script is None:
        request = Request(ranks, listed)
    else:
        request = Request(
            max(ranks or 1, least or 1),
            listed,
            max_restarts=count("reset_limit", reset_limit, least=0),
            min_np=least,
            max_np=most,
            host_discovery_script=host_discovery_script,
            slots_per_host=count("slots", slots) or 1,
            blacklist_cooldown_range=cooldown_range or COOLDOWN,
        )
    return run_as(request, func, args, kwargs, executable)[:least]


def _ranks(name: str, value: int | None, old_name: str, old_value: int | None) -> int | None:
    if old_value is None:
        return count(name, value)
    warnings.warn(f"{old_name} is deprecated; use {name}", DeprecationWarning, stacklevel=3)
    return count(old_name, old_value)
