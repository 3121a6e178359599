"""AutoTP: splits a torch model's layers among tensor-parallel ranks, as the C++ planner decides.

The layers keep their classes and their Parameter objects. Gradients follow docs/tensor-parallel.md.
"""

import copy
import json
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shoal import _native
from shoal._autotp import collectives, survey
from shoal._engine import parameters
from shoal.utils.logging import logger

_RECORDED = "_shoal_tensor_parallel"


def tp_model_init(
    model: nn.Module, tp_size: int, dtype: torch.dtype, config: object = None, **kwargs: Any
) -> nn.Module:
    """Only records the size. `initialize` splits the model, in the dtype that its config gives."""
    if any(value is not None for value in kwargs.values()):
        raise NotImplementedError(
            f"Shoal's tp_model_init does not take {', '.join(kwargs)}; consecutive ranks form each group"
        )
    setattr(model, _RECORDED, tp_size)
    return model


def merge_recorded(model: nn.Module, config: dict[str, Any]) -> dict[str, Any]:
    """The config, with the size that `tp_model_init` recorded on the model or on one that it wraps."""
    size = next((vars(one)[_RECORDED] for one in model.modules() if _RECORDED in vars(one)), None)
    if size is None:
        return config
    section = copy.copy(config.get("tensor_parallel") or {})
    if section.get("autotp_size", 0) not in (0, size):
        raise _native.InputError(
            f"tp_model_init was given a tp_size of {size}, but tensor_parallel.autotp_size is "
            f"{section['autotp_size']}; make them equal"
        )
    return config | {"tensor_parallel": section | {"autotp_size": size}}


def apply(
    model: nn.Module,
    settings: _native.Settings,
    group: _native.Communicator,
    whole_value: Callable[[nn.Parameter], Tensor],
) -> dict[str, _native.Split]:
    """Replaces each parameter's data with this rank's shard, and returns the splits by name."""
    found = survey.Survey(model)
    plan = _native.Plan(
        list(found.tensors.values()),
        settings,
        getattr(getattr(model, "config", None), "model_type", ""),
        json.dumps(survey.own_plan(model)),
        found.heads,
    )
    if dist.get_rank() == 0:
        logger.info("%s", plan.describe())
    splits = {parameter: plan.split(tensor, group.rank) for parameter, tensor in found.tensors.items()}
    named = {}
    for name, parameter in model.named_parameters():
        value = whole_value(parameter)
        if parameter in splits:
            named[name] = split = splits[parameter]
            value = split.share_of(value)
        set_value(parameter, value)
        if name in named and named[name].own:  # Only now, since a weak reference prevents a swap.
            parameters.tensor_parallel[parameter] = name
    collectives.connect(model, found, splits, group)
    return named


def set_value(parameter: nn.Parameter, value: Tensor) -> None:
    """Keeps the Parameter object, which optimizers and tied layers hold, even if it is on the meta device."""
    if parameter.is_meta and not value.is_meta:
        torch.utils.swap_tensors(parameter, nn.Parameter(value, parameter.requires_grad))
    else:
        parameter.data = value
