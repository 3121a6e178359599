"""`deepspeed.comm`: torch.distributed, with DeepSpeed's way of starting it and its few extra names.

Whatever is not defined here is torch.distributed's own, so a script may mix the two.
"""

import datetime
import os
import socket
from typing import Any

import torch.distributed as dist

from shoal import _native, _world

_LOOPBACK = "127.0.0.1"
# DeepSpeed and torch both have modules of these names, with different contents.
_OTHER_MODULES = ("config", "constants", "reduce_op", "torch", "utils")


def __getattr__(name: str) -> Any:
    if name.startswith("__") or name in _OTHER_MODULES:
        raise AttributeError(name)
    return getattr(dist, name)


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: datetime.timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: object = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Starts torch.distributed unless it is running. Outside a launcher, the job is this one process."""
    if dist.is_initialized():
        return
    if dist_init_required is False:
        raise _native.InputError(
            "dist_init_required is False, but torch.distributed has not been started; "
            "call torch.distributed.init_process_group first, or leave dist_init_required out"
        )
    if timeout is None:
        timeout = datetime.timedelta(minutes=float(os.environ.get("DEEPSPEED_TIMEOUT", 10)))
    found_rank, found_size, local_rank, local_size = _native.rank_from_environment() or (0, 1, 0, 1)
    is_launched = (world_size < 0 or rank < 0) and found_size > 1
    if world_size < 0 or rank < 0:
        rank, world_size = found_rank, found_size

    store = None
    if init_method is None:
        # Without a local size, a port alone can only mean this host.
        on_one_host = local_size == world_size or (
            local_size is None and local_rank == rank and "MASTER_PORT" in os.environ
        )
        store = _find_store(rank, world_size, on_one_host, distributed_port, timeout)
    if store is not None:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if local_size is None and world_size == found_size:  # The device depends on the local rank.
        if store is None:
            store, _, _ = next(dist.rendezvous(init_method or "env://", rank, world_size, timeout=timeout))
        _count_hosts(store, rank, world_size)
        store, init_method = dist.PrefixStore("default_pg", store), None
    # Under Slurm the GPU must be chosen before LOCAL_RANK is set. A worker without a launcher may name its
    # own later.
    kind = _world.device().type if _world.knows_device() else _native.device_kind()
    if is_launched:
        _set_torch_variables()
    backend = dist_backend or dist.get_default_backend_for_device(kind)
    dist.init_process_group(backend, init_method, timeout, world_size, rank, store)


def _count_hosts(store: Any, rank: int, size: int) -> None:
    # torchrun's store outlives the ranks, and holds the keys of earlier attempts.
    hosts = dist.PrefixStore(f"shoal/hosts/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)
    hosts.set(str(rank), str(_native.host_identity()))
    _world.note_hosts([int(hosts.get(str(peer))) for peer in range(size)], rank)


def _set_torch_variables() -> None:
    """Sets torchrun's variables, which scripts read. MPI launchers and srun use other names."""
    place = _native.rank_from_environment() or ()
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    os.environ.update({name: str(value) for name, value in zip(names, place, strict=True)})


def _find_store(rank: int, size: int, on_one_host: bool, port: int, timeout: datetime.timedelta) -> Any:
    """A store that other hosts cannot reach, if the job needs none of them. None leaves it to torch."""
    if size == 1:
        return dist.HashStore()
    if on_one_host:
        os.environ.setdefault("MASTER_ADDR", _LOOPBACK)
    elif "MASTER_ADDR" not in os.environ:
        raise _native.InputError(
            f"the job of {_native.describe_rank_variables()} may span several hosts, but MASTER_ADDR is "
            "not set; set it to rank 0's host on every rank, or start the job with `shoal launch`"
        )
    port = int(os.environ.setdefault("MASTER_PORT", str(port)))
    torchrun_has_one = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    if torchrun_has_one or os.environ["MASTER_ADDR"] not in (_LOOPBACK, "localhost"):
        return None
    listener = socket.create_server((_LOOPBACK, port)).detach() if rank == 0 else None
    return dist.TCPStore(_LOOPBACK, port, size, rank == 0, timeout, master_listen_fd=listener)


def get_local_rank() -> int:
    place = _native.rank_from_environment()
    return place[2] if place else _world.lone_local_rank() or 0


def get_world_group() -> Any:
    return dist.group.WORLD


def get_all_ranks_from_group(group: Any = None) -> list[int]:
    return list(dist.get_process_group_ranks(group or dist.group.WORLD))


def has_all_gather_into_tensor() -> bool:
    return True


def has_reduce_scatter_tensor() -> bool:
    return True


inference_all_reduce = dist.all_reduce
allgather_fn = dist.all_gather_into_tensor
reduce_scatter_fn = dist.reduce_scatter_tensor
