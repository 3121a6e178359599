"""Saving and loading an engine's optimizer: its state dicts, and its part of a checkpoint."""

import copy
from collections.abc import Callable
from typing import Any

import torch

from shoal import _world
from shoal._engine.foreign import replacing
from shoal._engine.hooks import Hooks
from shoal._engine.optimizer_state import OptimizerState
from shoal._engine.rules import Rules
from shoal._engine.whole import pointing_at
from shoal._native import InputError


class StateDicts:
    """A mixin of EngineOptimizer, which sets the attributes below."""

    optimizer: torch.optim.Optimizer
    follow_groups: Callable[[], None]
    _hooks: Hooks
    _rules: Rules
    _state: OptimizerState

    def _whole_state_dict(self) -> Any:
        with replacing(self.optimizer, state=self._state.snapshot()):
            return type(self.optimizer).state_dict(self.optimizer)

    def state_dict(self) -> Any:
        """Torch's state dict, or if the state is sharded this rank's shards, which fit only this layout."""
        if not self._state.is_sharded:
            return self._whole_state_dict()
        self._state.write_back()
        engine = self._hooks.engine
        state = {
            index: {"step": steps} | {key: engine.read(index, key, False) for key in keys}
            for index, (steps, keys) in enumerate(zip(engine.update_counts, engine.state_names, strict=True))
        }
        return {"state": state, "rank": _world.world().rank} | copy.deepcopy(self.unsharded_part())

    def load_state_dict(self, state_dict: Any) -> None:
        """Takes torch's state dict, this rank's from `state_dict`, or as in DeepSpeed a list by rank."""
        if isinstance(state_dict, list):
            state_dict = state_dict[_world.world().rank]
        if "scalars" in state_dict:
            return self._load_shards(state_dict)
        # Torch rounds the state to its parameter's dtype, so the parameters pose as fp32 meanwhile.
        in_fp32 = {
            p: torch.zeros((), dtype=torch.float32, device=p.device).expand(p.shape)
            for p in self._rules.layout
            if p.dtype != torch.float32
        }
        with pointing_at(in_fp32):
            type(self.optimizer).load_state_dict(self.optimizer, state_dict)
        self._state.forget_replaced()
        self._state.write_back()

    def _load_shards(self, saved: dict[str, Any]) -> None:
        if saved.get("rank", _world.world().rank) != _world.world().rank:
            raise InputError(
                f"load_state_dict was given rank {saved['rank']}'s shards of the state on rank "
                f"{_world.world().rank}. Each rank must load its own; or save with "
                "engine.save_checkpoint, or with engine.optimizer.optimizer.state_dict() on all ranks"
            )
        self.follow_groups()
        engine = self._hooks.engine
        for index, keys in enumerate(engine.state_names):
            engine.set_update_count(index, saved["state"][index]["step"])
            for key in keys:
                engine.write(index, key, saved["state"][index][key], False)
        self.note_loaded(saved)

    def unsharded_part(self) -> dict[str, Any]:
        """What a checkpoint needs besides the engine's tensors. It is the same on all ranks."""
        settings = [
            {key: value for key, value in group.items() if key != "params"}
            for group in self.optimizer.param_groups
        ]
        own = {"param_groups": settings, "scalars": {0: self._rules.scalars}}
        return own | {"whole_state": self._whole_state_dict()} if self._rules.needs_whole_tensors else own

    def note_loaded(self, own: dict[str, Any]) -> None:
        """Call it once the engine's tensors are loaded. `own` is an `unsharded_part`, or some of one."""
        if saved := own.get("param_groups"):
            if len(saved) != len(self.optimizer.param_groups):
                raise InputError(
                    f"the saved optimizer has {len(saved)} parameter groups, and this one "
                    f"{len(self.optimizer.param_groups)}; make the same groups, or pass "
                    "load_optimizer_states=False"
                )
            for group, settings in zip(self.optimizer.param_groups, saved, strict=True):
                group.update(settings)
        self._rules.scalars.clear()
        for scalars in own.get("scalars", {}).values():
            self._rules.scalars.update(copy.deepcopy(scalars))
        if "whole_state" in own:
            self.load_state_dict(copy.deepcopy(own["whole_state"]))
        self._state.show_new_entries()
