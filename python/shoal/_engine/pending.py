"""Includes ZenFlow's pending updates in weights that are taken from the model rather than from the engine.

This is needed only below stage 3. Released weights are always gathered with the updates.
"""

from typing import Any

import torch
from torch import nn

from shoal import _native, _world

_REMEDY = "or first call engine.apply_pending_updates() on every rank"


def _has_any(engine: _native.Engine) -> bool:
    return engine.has_pending_updates and not engine.releases_weights


def apply(engine: _native.Engine) -> None:
    """For an engine that is being destroyed. Collective, if any update is pending."""
    if _has_any(engine):
        _world.await_all_ranks("destroy() under ZenFlow", _REMEDY)
        engine.apply_pending_updates()


def complete_state(engine: _native.Engine, state: dict[str, Any]) -> None:
    """Replaces a state dict's weights with up-to-date copies. Collective, if any update is pending."""
    # With keep_vars, the caller has asked for the parameters themselves.
    if not _has_any(engine) or any(isinstance(value, nn.Parameter) for value in state.values()):
        return
    _world.await_all_ranks("state_dict() under ZenFlow", _REMEDY)
    trained = {tensor.data_ptr() for tensor in engine.tensors if tensor.requires_grad}
    copies: dict[int, torch.Tensor] = {}  # By address, so that tied weights share one.
    engine.show_pending_updates(True)
    try:
        for name, value in state.items():
            if torch.is_tensor(value) and value.data_ptr() in trained:
                state[name] = copies.setdefault(value.data_ptr(), value.clone())
    finally:
        engine.show_pending_updates(False)
