"""This rank's device, and the communicator from which every engine of the process splits its own."""

import functools
import os
import secrets
import time
from typing import Any

import torch
import torch.distributed as dist

from shoal import _native

PATIENCE_SECONDS = 60.0

_asked: int | None = None  # The GPU that the script has named.


@functools.cache
def device() -> torch.device:
    """The first call decides it for the process, and makes it torch's current device."""
    if _native.device_kind() != "cpu" and (index := _gpu_index()) is not None:
        _native.ask_for_gpu(index)
    return torch.device(_native.device_name())


def _gpu_index() -> int | None:
    """The GPU that the script has chosen. With None, the launcher's variables decide."""
    if _asked is not None or _native.rank_from_environment() is not None:
        return _asked
    if (index := lone_local_rank()) is not None:
        return index
    return int(torch.accelerator.current_device_index()) if torch.accelerator.is_available() else None


def knows_device() -> bool:
    return _asked is not None or _native.rank_from_environment() is not None or lone_local_rank() is not None


def lone_local_rank() -> int | None:
    """A script that spawns its workers may set LOCAL_RANK, and pass their ranks as arguments."""
    text = os.environ.get("LOCAL_RANK", "-1")
    if text != "-1" and not text.isdecimal():
        raise _native.InputError(
            f'the environment variable LOCAL_RANK is "{text}"; it must be a whole number'
        )
    return None if text == "-1" else int(text)


def use_gpu(index: int | None) -> None:
    """Selects the GPU that args.device_rank names. None and -1 name none."""
    global _asked
    if index is None or index < 0 or _native.device_kind() == "cpu":
        return
    _asked = index
    if device().index != index:
        raise _native.InputError(
            f"args.device_rank is {index}, but this process uses {device()} already; set LOCAL_RANK={index} "
            "before init_distributed, zero.Init and get_accelerator"
        )


@functools.cache
def world() -> _native.Communicator:
    """All ranks of torch.distributed, which must have been started. The first call is collective."""
    _native.mute_log(dist.get_rank() != 0)
    if dist.get_world_size() == 1:
        return _native.single_rank()
    place = _native.rank_from_environment()
    if device().type == "cpu" or (place and place[3] is None):
        ranks: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(ranks, (_native.host_identity(), secrets.token_hex(16)))
        hosts = [host for host, _ in ranks]
        note_hosts(hosts, dist.get_rank())
        if device().type == "cpu" and len(set(hosts)) == 1:
            return _native.join_local_ranks(ranks[0][1], dist.get_rank(), dist.get_world_size())
    return _native.over_torch_group(TorchGroup(dist.group.WORLD))


def note_hosts(hosts: list[int], rank: int) -> None:
    """Given every rank's host, completes this rank's place if its launcher gave no local size."""
    _native.set_place_on_host(hosts[:rank].count(hosts[rank]), hosts.count(hosts[rank]))


def await_all_ranks(call: str, alternative: str) -> None:
    """A barrier that gives up, for calls that scripts often make on one rank, where a gather would hang."""
    store, ranks = dist.distributed_c10d._get_default_store(), dist.get_world_size()
    key = "shoal/arrivals"
    everyone = -(-store.add(key, 1) // ranks) * ranks
    deadline = time.monotonic() + PATIENCE_SECONDS
    while store.add(key, 0) < everyone:
        if time.monotonic() > deadline:
            store.add(key, -1)
            raise _native.InputError(
                f"{call} gathers state that ZeRO has sharded, but not all ranks came to it within "
                f"{PATIENCE_SECONDS:g} s. Do it on every rank, and use the result on one; {alternative}"
            )
        time.sleep(0.001)


class TorchGroup:
    """The collectives of comm::Communicator over a torch.distributed group. Tensors are flat."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)

    def all_reduce(self, values: torch.Tensor, maximum: bool) -> None:
        wide = values.float() if values.dtype in (torch.float16, torch.bfloat16) else values  # To round once.
        dist.all_reduce(wide, dist.ReduceOp.MAX if maximum else dist.ReduceOp.SUM, self._group)
        values.copy_(wide)

    def all_gather(self, whole: torch.Tensor, part: torch.Tensor) -> None:
        _newest("all_gather_single", "all_gather_into_tensor")(whole, part, group=self._group)

    def reduce_scatter(self, part: torch.Tensor, whole: torch.Tensor) -> None:
        if whole.is_cpu:  # Gloo's own is a whole all-reduce, with twice the traffic.
            received = torch.empty_like(whole)
            dist.all_to_all_single(received, whole, group=self._group)
            torch.sum(received.view(self.size, -1), 0, out=part)
        else:
            _newest("reduce_scatter_single", "reduce_scatter_tensor")(part, whole, group=self._group)

    def all_to_all(
        self, received: torch.Tensor, counts: list[int], sent: torch.Tensor, sent_counts: list[int]
    ) -> None:
        dist.all_to_all_single(received, sent, counts, sent_counts, self._group)

    def broadcast(self, values: torch.Tensor, root: int) -> None:
        dist.broadcast(values, dist.get_global_rank(self._group, root), self._group)

    def barrier(self) -> None:
        nothing = torch.zeros(1, device=device())
        dist.all_reduce(nothing, group=self._group)
        nothing.item()

    def split(self, color: int) -> "TorchGroup":
        """Only for a group of all ranks, since every rank must help to make each new group."""
        colors = torch.empty(self.size, dtype=torch.int64, device=device())
        self.all_gather(colors, torch.tensor([color], device=device()))
        members: dict[int, list[int]] = {}
        for rank, theirs in enumerate(colors.tolist()):
            members.setdefault(theirs, []).append(rank)
        return TorchGroup({theirs: dist.new_group(ranks) for theirs, ranks in members.items()}[color])


def _newest(name: str, old_name: str) -> Any:
    return getattr(dist, name, None) or getattr(dist, old_name)
