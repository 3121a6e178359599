"""This rank's device, and the communicator that every engine of the process shares."""

import functools
import secrets

import torch
import torch.distributed as dist

from shoal import _native


@functools.cache
def device() -> torch.device:
    return torch.device(_native.device_name())


@functools.cache
def world() -> _native.Communicator:
    """All ranks of torch.distributed, which must have been started. The first call is collective."""
    if dist.get_world_size() == 1:
        return _native.single_rank()
    job = [secrets.token_hex(16)]
    dist.broadcast_object_list(job)
    return _native.join_local_ranks(job[0], dist.get_rank(), dist.get_world_size())
