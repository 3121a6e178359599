"""Hands a model's parameters, and its optimizer's groups and state, to a native engine."""

import re
from typing import Any

import torch
from torch import nn

from shoal import _autotp, _native, _world
from shoal._dtypes import DTYPES
from shoal._engine import backward, gradients, parameters, precision, weights
from shoal._engine.config import Config
from shoal._engine.hooks import Hooks
from shoal._engine.rules import Rules, roles_of
from shoal._engine.units import Units, mark_leaves
from shoal._native import InputError

_QUERY = re.compile(r"(^|\.)(q_proj|query|wq|q_b_proj|kv_b_proj)[^.]*\.weight$")
_KEY_OR_VALUE = re.compile(r"(^|\.)([kv]_proj|key|value|w[kv])[^.]*\.weight$")


def shard(model: nn.Module, config: Config, rules: Rules | None, steps_per_epoch: int) -> Hooks:
    """Collective. Makes a native engine for the model, and returns the hooks that connect the two."""
    settings = config.settings
    groups_of = {} if rules is None else rules.group_of
    names = _names_of(model, groups_of)
    parameters.require_not_tensor_parallel(model)
    _take_from_other_engines(names)
    _check(names)
    _choose_dtype(model, names, settings)
    groups = _native.Groups(settings, _world.world().split(0, "an engine's own group"))
    _broadcast_from_rank_0(model, names, settings)
    splits = {}
    if settings.tensor_parallel > 1:
        splits = _autotp.apply(model, settings, groups.tensor, parameters.take_full_values)

    mark_leaves(model, config.leaves)
    persistent = _persistent(names, config)
    in_fp32 = precision.kept_in_fp32(model, DTYPES[settings.dtype])
    units, roles = Units(model, persistent), roles_of(model)
    heads = _count_heads(model, names) if settings.optimizer[1].get("per_head_muon") else {}
    members = [
        _native.WrappedParam(
            name=name,
            tensor=parameter,
            unit=units.of(parameter),
            group=groups_of.get(parameter) if parameter.requires_grad else None,
            role=roles.get(parameter, "vector"),
            heads=heads.get(name, 1),
            split=splits.get(name),
            sharded=parameters.sharded_tensor_of(parameter),
            keeps_fp32=parameter in in_fp32,
            persistent=parameter in persistent,
        )
        for parameter, name in names.items()
    ]
    engine = _native.Engine(
        units.names, members, settings, rules.now() if rules else [], groups, steps_per_epoch
    )
    for parameter in names:
        parameters.sharded_tensors.pop(parameter, None)
        if settings.zero_stage == 3:
            parameters.add_ds_attributes(
                parameter, is_persistent=parameter in persistent or not engine.releases_weights
            )
        else:
            parameters.remove_ds_attributes(parameter)
    gradients.install()
    backward.install()
    weights.watch(engine)
    hooks = Hooks(engine, model)
    for module, needed, is_boundary in units.users(engine.releases_weights):
        hooks.attach(module, needed, is_boundary)
    hooks.watch_state_dict(model)
    return hooks


def _names_of(model: nn.Module, optimized: dict[nn.Parameter, int]) -> dict[nn.Parameter, str]:
    """The parameters to shard. The optimizer may have more than the model, such as a loss's temperature."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    extra = [parameter for parameter in optimized if parameter not in names]
    if optimized and len(extra) == len(optimized):
        raise InputError("the optimizer has none of the model's parameters; make it from this model")
    names |= {parameter: f"outside_the_model.{i}" for i, parameter in enumerate(extra)}
    for parameter, name in names.items():
        if parameter.is_meta or isinstance(parameter, nn.parameter.UninitializedParameter):
            raise InputError(
                f"{name} has no values yet; load or initialize the model's weights before initialize"
            )
        if parameter.dtype not in DTYPES.values() and (
            parameter.requires_grad or parameter.dtype == torch.float64
        ):
            raise InputError(
                f"{name} is {parameter.dtype}; Shoal trains float32, bfloat16 and float16 parameters"
            )
    return {parameter: name for parameter, name in names.items() if parameters.can_shard(parameter)}


def _take_from_other_engines(names: dict[nn.Parameter, str]) -> None:
    for parameter, name in names.items():
        if place := _native.place_of(parameter):
            if not all(other in names for other in place[0].tensors):
                raise InputError(
                    f"{name} belongs to another engine; destroy() that one, or put both models in one module"
                )
            Hooks.of(place[0]).close()


def _check(names: dict[nn.Parameter, str]) -> None:
    places: dict[tuple[int, int], str] = {}
    for parameter, name in names.items():
        first = places.setdefault((_native.storage_of(parameter), parameter.storage_offset()), name)
        if first != name:
            raise InputError(
                f"{first} and {name} share memory; to tie them, assign the parameter rather than its .data"
            )


def _choose_dtype(model: nn.Module, names: dict[nn.Parameter, str], settings: _native.Settings) -> None:
    """A config that enables no precision leaves a 16-bit model as it is."""
    exempt = {one for dtype in {p.dtype for p in names} for one in precision.kept_in_fp32(model, dtype)}
    dtypes = {p.dtype for p in names if p.dtype != torch.float32 or p not in exempt}
    own = [name for name, dtype in DTYPES.items() if dtype in dtypes]
    if settings.dtype == "fp32" and len(own) == 1:
        settings.dtype = own[0]
    elif settings.dtype == "fp32" and own:
        _native.log(
            f"note: the model mixes {' and '.join(own)} parameters, and all become fp32; to keep 16 bits, "
            "enable bf16 or fp16 in the config"
        )


def _persistent(names: dict[nn.Parameter, str], config: Config) -> set[nn.Parameter]:
    """The parameters that stay whole at stage 3. Libraries rely on using those on one rank alone."""
    persistent: set[nn.Parameter] = set()
    room = config.all_persistent_elements
    for parameter in names if config.settings.zero_stage == 3 else ():
        # PEFT runs its prompt encoder on one rank to save it, whatever its size.
        is_prompt = "prompt_encoder" in names[parameter].split(".")
        if is_prompt or parameter.numel() <= min(config.persistent_elements, room):
            persistent.add(parameter)
            room -= parameter.numel()
    return persistent


def move_buffers(model: nn.Module, of_weights: torch.dtype) -> None:
    """Moves them to the device. A norm's running statistics also take its weight's dtype, as ATen needs."""
    for module in model.modules():
        dtype = of_weights if isinstance(module, nn.modules.batchnorm._NormBase) else None
        for buffer in module.buffers(recurse=False):
            buffer.data = buffer.to(_world.device(), dtype if buffer.is_floating_point() else None)


def _broadcast_from_rank_0(
    model: nn.Module, names: dict[nn.Parameter, str], settings: _native.Settings
) -> None:
    """Also moves to the device the buffers and the parameters that the engine does not manage."""
    move_buffers(model, DTYPES[settings.dtype])
    others = {p: name for name, p in model.named_parameters() if p not in names}
    for parameter in others:
        parameter.data = parameter.data.to(_world.device())
    if _world.world().size == 1:
        return
    for tensor, name in (names | others | {buffer: name for name, buffer in model.named_buffers()}).items():
        if parameters.sharded_tensor_of(tensor) is None:
            values = tensor.data = tensor.data.contiguous()
            _world.world().broadcast(values.view(-1).view(torch.uint8), 0, name)


def _count_heads(model: nn.Module, names: dict[nn.Parameter, str]) -> dict[str, int]:
    config: Any = getattr(model, "config", None)
    queries = getattr(config, "num_attention_heads", 0)
    counts = {_QUERY: queries, _KEY_OR_VALUE: getattr(config, "num_key_value_heads", None) or queries}
    heads = {
        name: n for name in names.values() for pattern, n in counts.items() if n and pattern.search(name)
    }
    if not heads:
        raise InputError(
            "per_head_muon needs a model with config.num_attention_heads, and weights named like "
            "q_proj, query or wq"
        )
    return heads
