"""Makes replacing, casting, tying and loading an engine's parameters work, or fail at the call.

Edits of a whole weight need nothing here: the native engine finds them before its next step. The patches of
nn.Parameter and nn.Module below change nothing for parameters that neither an engine nor zero.Init manages.
"""

import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from shoal import _native
from shoal._engine import consolidated, parameters
from shoal._engine.compiler import never_compiled
from shoal._engine.foreign import is_inside_step
from shoal._native import InputError

_TORCH_APPLY = nn.Module._apply

# The engines' parameters, by the `_address` of the memory that the engine gave them.
_owners: "weakref.WeakValueDictionary[Any, nn.Parameter]" = weakref.WeakValueDictionary()
_reassigned = WeakIdKeyDictionary()  # Its keys are the released parameters that were given new `.data`.


def _address(values: Tensor) -> Any:
    """Where a tensor begins. A released weight has no pointer, but keeps its storage object."""
    if type(values) not in (Tensor, nn.Parameter) or not _native.storage_of(values):
        return None
    if parameters.is_released(values):
        return _native.storage_of(values), values.storage_offset()
    return values.data_ptr()


@never_compiled
def _set_data(parameter: nn.Parameter, values: Tensor) -> None:
    if values is parameter or is_inside_step():
        return parameters.set_data(parameter, values)
    place, owner = _native.place_of(parameter), _owners.get(_address(values))
    is_of_another = owner is not None and owner is not parameter and (place or parameters.is_released(values))
    if is_of_another and (theirs := _native.place_of(owner)):
        raise InputError(
            f"another parameter's .data cannot be that of {theirs[0].names[theirs[1]]}, since an engine "
            "keeps each in its own memory; assign a clone() of it (at stage 3, made inside "
            "zero.GatheredParameters), or to tie them, assign the parameter itself"
        )
    if place and parameters.is_released(parameter):
        return _assign_released(parameter, values, *place)
    return parameters.set_data(parameter, values)


def _assign_released(parameter: nn.Parameter, values: Tensor, engine: _native.Engine, index: int) -> None:
    """Collective. Each rank takes its shard of the values."""
    if (values.shape, values.dtype) != (parameter.shape, parameter.dtype):
        raise InputError(
            f"at stage 3, the .data of {engine.names[index]} must keep the shape {list(parameter.shape)} and "
            f"{parameter.dtype}; resize or cast the model before initialize"
        )
    if not parameters.is_released(values):
        consolidated.invalidate()
        engine.set_weight(index, values)
        _reassigned[parameter] = None
    elif parameter in _reassigned:  # Otherwise it is the weight's own data, and nothing changes.
        raise InputError(
            f"the .data that is assigned to {engine.names[index]} has no values, since stage 3 had released "
            "it; make a backup with clone() inside zero.GatheredParameters"
        )


@never_compiled
def _apply(module: nn.Module, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
    """Takes the place of the method behind `to()`, `half()`, `cpu()` and the like."""
    converted = functools.cache(lambda dtype, device: fn(torch.empty(0, dtype=dtype, device=device)))
    for name, parameter in nn.Module.named_parameters(module, recurse=recurse):
        place = _native.place_of(parameter)
        is_released = parameters.is_sharded(parameter) and parameters.is_released(parameter)
        # Inside zero.Init, which is a dispatch mode, the conversion itself gathers the values.
        if not place and (not is_released or torch._C._len_torch_dispatch_stack()):
            continue
        like = converted(parameter.dtype, parameter.device)
        if (like.dtype, like.device) == (parameter.dtype, parameter.device):
            continue
        if not place and like.device == parameter.device:
            parameters.cast_sharded(parameter, like.dtype)
        elif is_released:
            raise InputError(
                f"to(), half() and the like cannot make {name} {like.dtype} on {like.device}, since stage 3 "
                "has sharded it. Cast the model before initialize, or enable bf16 or fp16 in the config; to "
                "export it, use engine.save_16bit_model"
            )
        elif place and place[0].is_trainable(place[1]):
            warnings.warn(
                "to(), half() or the like has converted an engine's parameters. They must have their dtype "
                "and device again at the engine's next step or save; to train in 16 bits, use the config",
                stacklevel=1,
            )
    return _TORCH_APPLY(module, fn, recurse)


@never_compiled
def _gather_when_tied(module: nn.Module, name: str, parameter: nn.Parameter | None) -> None:
    """Runs when any module is given a parameter. A released one may belong to a different unit."""
    from shoal.zero import register_external_parameter  # That module imports this package.

    is_new = parameter is not None and module._parameters.get(name) is not parameter
    if is_new and not vars(parameter).get("ds_persist", True) and _native.place_of(parameter):
        register_external_parameter(module, parameter)


def load_released(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Collective. Runs before load_state_dict, which cannot copy into weights that stage 3 has released."""
    from shoal.zero import GatheredParameters  # That module imports this package.

    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        values: Any = state.get(prefix + name)
        if torch.is_tensor(values) and values.shape == parameter.shape and parameters.is_released(parameter):
            with GatheredParameters(parameter, modifier_rank=0), torch.no_grad():
                parameter.copy_(values)
            state[prefix + name] = parameter  # Torch skips copying a tensor to itself.


@functools.cache
def install() -> None:
    nn.Parameter.data = property(Tensor.data.__get__, _set_data)
    nn.Module._apply = _apply
    nn.modules.module.register_module_parameter_registration_hook(_gather_when_tied)


def watch(engine: _native.Engine) -> None:
    install()
    for parameter in engine.tensors:
        _owners[address := _address(parameter.data)] = parameter
        weakref.finalize(engine, _owners.pop, address, None)
