"""Where an engine's curves go: TensorBoard and CSV files, which C++ writes, and Weights & Biases."""

import importlib
import importlib.util
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist

from shoal import _native
from shoal._engine.config import is_on


class Monitor:
    """Every rank has one, and rank 0's writes."""

    def __init__(self, settings: _native.Settings, wandb: dict[str, Any] | None) -> None:
        self.enabled = _native.has_monitors(settings) or wandb is not None
        if wandb is not None and importlib.util.find_spec("wandb") is None:
            raise _native.InputError("the config enables wandb, which is not installed; pip install wandb")
        writes = not dist.is_initialized() or dist.get_rank() == 0
        self._files = _native.Monitors(settings) if writes else None
        self._wandb = _start_wandb(wandb) if writes and wandb is not None else None

    def write_events(self, events: Iterable[tuple[str, Any, int]]) -> None:
        """Each is a curve's name, a value and the number of samples so far."""
        if self._files is None:
            return
        for name, value, samples in events:
            self._files.record(name, float(value), samples)
            if self._wandb is not None:
                self._wandb.log({name: float(value)}, step=samples)
        self._files.flush()


def _start_wandb(section: dict[str, Any]) -> Any:
    wandb = importlib.import_module("wandb")
    if wandb.run is None:  # Otherwise the script has started one, and the curves join it.
        project = section.get("project", "deepspeed")
        wandb.init(project=project, group=section.get("group"), entity=section.get("team"))
    return wandb


def from_config(config: dict[str, Any], settings: _native.Settings) -> Monitor:
    wandb = config.get("wandb") or {}
    return Monitor(settings, wandb if is_on(wandb.get("enabled"), "wandb.enabled") else None)
