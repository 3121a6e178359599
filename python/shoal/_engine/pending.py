"""Gets ZenFlow's pending updates into weights that are taken from the model rather than from the engine."""

from typing import Any

import torch
from torch import nn

from shoal import _native, _world


def apply_or_warn(engine: _native.Engine) -> None:
    """For an engine that is giving up its model. Released weights are gathered with the updates anyway."""
    if _can_complete_alone(engine):
        engine.apply_pending_updates()


def complete_state(engine: _native.Engine, state: dict[str, Any]) -> None:
    """Replaces the weights in a state dict with complete copies. Tied weights share one."""
    # With keep_vars, the caller has asked for the parameters themselves.
    if any(isinstance(value, nn.Parameter) for value in state.values()) or not _can_complete_alone(engine):
        return
    index_at = {tensor.data_ptr(): i for i, tensor in enumerate(engine.tensors) if tensor.requires_grad}
    copies: dict[int, Any] = {}
    for name, value in state.items():
        if torch.is_tensor(value) and (index := index_at.get(value.data_ptr())) is not None:
            if index not in copies:
                copies[index] = engine.gather_weight(index, 0)
            state[name] = copies[index]


def _can_complete_alone(engine: _native.Engine) -> bool:
    """Below stage 3 one rank may ask without the others, which hold the rest of the updates."""
    if not engine.has_pending_updates or engine.releases_weights:
        return False
    if _world.world().size == 1:
        return True
    _native.log(
        "warning: these weights lack ZenFlow's pending updates; save with engine.save_16bit_model or "
        "engine.save_checkpoint, or first call engine.apply_pending_updates() on every rank"
    )
    return False
