"""Shards, gathers and releases single parameters, for zero.Init and zero.GatheredParameters.

A stage 3 parameter's values are in an engine. Before it has one, or after that was destroyed, they are in a
ShardedTensor.
"""

import enum
import functools
import itertools
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from shoal import _lacking, _native, _world


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


@dataclass
class _FullCopy:
    """The record of a gathered parameter. Both tensors are None if it was whole already."""

    sharded_data: torch.Tensor | None  # Its `.data` before it was gathered.
    fingerprint: torch.Tensor | None  # That of the values which the shards hold.
    depth: int = 0  # How many GatheredParameters contexts are open for it.


sharded_tensors = WeakIdKeyDictionary()  # Parameter to _native.ShardedTensor.
tensor_parallel = WeakIdKeyDictionary()  # Parameter to name, for those that AutoTP has split among ranks.
_full_copies = WeakIdKeyDictionary()  # Parameter to _FullCopy.
_on_host = WeakIdKeyDictionary()  # Parameter to the `on_host` with which it was sharded.
_ids = itertools.count()


def can_shard(parameter: nn.Parameter) -> bool:
    return bool(parameter.is_floating_point() and parameter.numel() > 0)


def is_sharded(parameter: nn.Parameter) -> bool:
    return hasattr(parameter, "ds_id")


def is_released(values: torch.Tensor) -> bool:
    """Whether it has a shape but no bytes, as a stage 3 weight does outside its unit."""
    try:
        values.data_ptr()
    except RuntimeError:
        return True
    return False


def set_data(parameter: nn.Parameter, values: torch.Tensor) -> None:
    """Assigns `.data` with torch's own setter, bypassing the checks that weights.py adds for scripts."""
    torch.Tensor.data.__set__(parameter, values)


def add_ds_attributes(parameter: nn.Parameter, is_persistent: bool = False) -> None:
    """Sets the attributes by which libraries written for DeepSpeed recognize a stage 3 parameter."""
    if not is_sharded(parameter):
        parameter.ds_id = next(_ids)
    parameter.ds_shape = parameter.shape
    parameter.ds_numel = parameter.numel()
    parameter.ds_persist = is_persistent
    parameter.ds_status = ZeroParamStatus.NOT_AVAILABLE
    # DeepSpeed has a method. A partial, unlike a lambda, can be pickled with the parameter.
    parameter.partition_numel = functools.partial(int, -(-parameter.numel() // _world.world().size))
    _lacking.cover_parameters()


def remove_ds_attributes(parameter: nn.Parameter) -> None:
    for name in ("ds_id", "ds_shape", "ds_numel", "ds_persist", "ds_status", "partition_numel"):
        vars(parameter).pop(name, None)


def shard(parameter: nn.Parameter, dtype: torch.dtype | None = None, on_host: bool = False) -> None:
    """Collective. A single rank keeps the parameter whole, unless it is to move from a GPU to the host."""
    like = torch.empty(0, dtype=dtype or parameter.dtype)
    if _world.world().size == 1 and not (on_host and _world.device().type != "cpu"):
        set_data(parameter, parameter.data.to(_world.device(), like.dtype))
        return
    what = f"weights of a {list(parameter.shape)} parameter"
    sharded_tensors[parameter] = _native.ShardedTensor(parameter, like, on_host, what, _world.world())
    _on_host[parameter] = on_host


def cast_sharded(parameter: nn.Parameter, dtype: torch.dtype) -> None:
    """Collective. Changes the dtype of a sharded parameter that has no engine."""
    set_data(parameter, take_full_values(parameter))
    shard(parameter, dtype, _on_host.get(parameter, False))


def sharded_tensor_of(parameter: nn.Parameter) -> _native.ShardedTensor | None:
    """Its ShardedTensor. That is forgotten once the script gives the parameter other `.data`."""
    if (
        parameter in sharded_tensors
        and parameter not in _full_copies
        and not sharded_tensors[parameter].holds(parameter)
    ):
        del sharded_tensors[parameter]
    return sharded_tensors.get(parameter)  # type: ignore[no-any-return]


def take_full_values(parameter: nn.Parameter) -> torch.Tensor:
    """Collective. Gathers the parameter's values, and drops its ShardedTensor."""
    return sharded_tensors.pop(parameter).read() if sharded_tensor_of(parameter) else parameter.detach()


def require_not_tensor_parallel(model: nn.Module) -> None:
    for parameter in model.parameters():
        if parameter in tensor_parallel:
            raise _native.InputError(
                f"{tensor_parallel[parameter]} is cut among tensor-parallel ranks already, so this model "
                "cannot get another engine; keep using the first, or save the model and load it anew"
            )


def gather(parameter: nn.Parameter) -> None:
    """Collective. Points the parameter at a whole copy, whose aliases stay valid after `release`."""
    if parameter not in _full_copies:
        place, values = _native.place_of(parameter), sharded_tensor_of(parameter)
        whole = place[0].unshard(place[1]) if place else values.read() if values else None
        _full_copies[parameter] = _FullCopy(None, None)
        if whole is not None:
            _full_copies[parameter] = _FullCopy(parameter.data, _native.fingerprint(whole))
            set_data(parameter, whole)
        parameter.ds_status = ZeroParamStatus.AVAILABLE
    _full_copies[parameter].depth += 1


def keep_edits(parameter: nn.Parameter, rank: int) -> None:
    """Collective. Writes the gathered copy that `rank` holds to every rank's shard."""
    if parameter in tensor_parallel:
        raise _native.InputError(
            f"{tensor_parallel[parameter]} is cut among tensor-parallel ranks, so no one rank can modify it; "
            "use utils.safe_set_full_fp32_param"
        )
    if parameter.shape != parameter.ds_shape:
        raise _native.InputError(
            f"a gathered parameter changed its shape from {list(parameter.ds_shape)} to "
            f"{list(parameter.shape)}; make a new parameter instead"
        )
    set_data(parameter, values := parameter.data.contiguous())
    _world.world().broadcast(values, rank, f"edits of a {list(values.shape)} parameter")
    if place := _native.place_of(parameter):
        place[0].set_weight(place[1], values)
    elif parameter in sharded_tensors:
        sharded_tensors[parameter].write(values)
    if (full := _full_copies[parameter]).fingerprint is not None:
        full.fingerprint = _native.fingerprint(values)


def would_lose_edits(parameter: nn.Parameter) -> bool:
    """Whether `release` would now discard a copy that differs from the shards."""
    full = _full_copies[parameter]
    if full.depth > 1 or full.fingerprint is None:
        return False
    now = _native.fingerprint(parameter)
    return now.device != full.fingerprint.device or not torch.equal(now, full.fingerprint)


def release(parameter: nn.Parameter) -> None:
    full = _full_copies[parameter]
    full.depth -= 1
    if full.depth > 0:
        return
    del _full_copies[parameter]
    parameter.ds_status = ZeroParamStatus.NOT_AVAILABLE
    if full.sharded_data is not None:
        set_data(parameter, full.sharded_data)
        if place := _native.place_of(parameter):
            place[0].reshard(place[1])
