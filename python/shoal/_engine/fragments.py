"""A parameter's master weight, gradient and optimizer state, whole or as this rank's flat shard.

The `full` functions are collective, and every rank must set the same values. Gradients exist between backward
and step. They are averaged over the ranks and have no loss scale, but are not yet clipped.
"""

import torch
from torch import nn

from shoal import _native
from shoal._engine import consolidated, optimizer_state, parameters

_MASTER, _GRADIENT = "master", "gradient"


def _place(parameter: nn.Parameter, field: str) -> tuple[_native.Engine, int]:
    if (place := _native.place_of(parameter)) is None:
        raise _native.InputError("no engine manages this parameter; pass its model to initialize first")
    if field not in (_MASTER, _GRADIENT):
        optimizer_state.write_back(place[0])
    return place


def _get(parameter: nn.Parameter, field: str, whole: bool) -> torch.Tensor | None:
    engine, index = _place(parameter, field)
    return engine.read(index, field, whole)


def _set(parameter: nn.Parameter, field: str, value: torch.Tensor, whole: bool) -> None:
    consolidated.invalidate()
    engine, index = _place(parameter, field)
    if field == _MASTER:  # Reading applies an earlier `p.data = ...`, which would otherwise win later.
        engine.read(index, field, False)
    engine.write(index, field, value, whole)


def safe_get_full_fp32_param(param: nn.Parameter) -> torch.Tensor | None:
    if values := parameters.sharded_tensor_of(param):
        return values.read().float()
    if parameters.is_sharded(param) and _native.place_of(param) is None:  # zero.Init has left it whole.
        return param.detach().to(torch.float32, copy=True)
    return _get(param, _MASTER, True)


def safe_get_full_grad(param: nn.Parameter) -> torch.Tensor | None:
    return _get(param, _GRADIENT, True)


def safe_get_full_optimizer_state(param: nn.Parameter, optim_state_key: str) -> torch.Tensor | None:
    return _get(param, optim_state_key, True)


def safe_set_full_fp32_param(param: nn.Parameter, value: torch.Tensor) -> None:
    _set(param, _MASTER, value, True)


def safe_set_full_grad(param: nn.Parameter, value: torch.Tensor) -> None:
    _set(param, _GRADIENT, value, True)


def safe_set_full_optimizer_state(param: nn.Parameter, value: torch.Tensor, optim_state_key: str) -> None:
    _set(param, optim_state_key, value, True)


def safe_get_local_fp32_param(param: nn.Parameter) -> torch.Tensor | None:
    return _get(param, _MASTER, False)


def safe_get_local_grad(param: nn.Parameter) -> torch.Tensor | None:
    return _get(param, _GRADIENT, False)


def safe_get_local_optimizer_state(param: nn.Parameter, optim_state_key: str) -> torch.Tensor | None:
    return _get(param, optim_state_key, False)


def safe_set_local_fp32_param(param: nn.Parameter, value: torch.Tensor) -> None:
    _set(param, _MASTER, value, False)


def safe_set_local_grad(param: nn.Parameter, value: torch.Tensor) -> None:
    _set(param, _GRADIENT, value, False)


def safe_set_local_optimizer_state(param: nn.Parameter, value: torch.Tensor, optim_state_key: str) -> None:
    _set(param, optim_state_key, value, False)
