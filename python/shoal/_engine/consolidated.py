"""Lets a stage 3 model's state_dict() give the copies that _consolidated_16bit_state_dict() has just made.

Scripts call save_pretrained on rank 0 at that point. DeepSpeed's would write empty tensors, and Shoal's
released weights would raise.
"""

import weakref
from typing import Any

import torch
from torch import nn

from shoal import _native
from shoal._engine import parameters

_hooks: "weakref.WeakKeyDictionary[nn.Module, _StateDictHook]" = weakref.WeakKeyDictionary()


class _StateDictHook:
    """It refers to the copies weakly, so it gives them only while the script holds them."""

    def __init__(self) -> None:
        self.copies: dict[str, tuple[weakref.ref[torch.Tensor], int]] = {}  # With the version of each.
        self.engine: weakref.ref[_native.Engine] | None = None
        self.update_counts: list[int] = []

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
        engine = None if self.engine is None else self.engine()
        if engine is None or engine.update_counts != self.update_counts:
            return
        for name, (reference, version) in self.copies.items():
            copy = reference()
            if copy is not None and copy._version == version and _is_released(state.get(prefix + name)):
                state[prefix + name] = copy

    def __reduce__(self) -> tuple[Any, ...]:
        """In a copy or a pickle of the model, the hook does nothing."""
        return _StateDictHook, ()


def register(model: nn.Module, engine: _native.Engine, state: dict[str, Any]) -> None:
    if model not in _hooks:
        _hooks[model] = _StateDictHook()
        model.register_state_dict_post_hook(_hooks[model])
    hook = _hooks[model]
    hook.engine, hook.update_counts = weakref.ref(engine), engine.update_counts
    hook.copies = {
        name: (weakref.ref(copy), copy._version)
        for name, copy in state.items()
        if torch.is_tensor(copy) and not copy.is_inference()
    }


def invalidate() -> None:
    """Call it when weights change other than by a step, since the copies are then out of date."""
    for hook in _hooks.values():
        hook.copies = {}


def _is_released(value: Any) -> bool:
    """False for a parameter, since with keep_vars the caller has asked for the parameters themselves."""
    return torch.is_tensor(value) and not isinstance(value, nn.Parameter) and parameters.is_released(value)
