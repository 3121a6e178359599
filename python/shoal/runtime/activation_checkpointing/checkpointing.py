"""`deepspeed.checkpointing`: recomputation in backward, on torch.utils.checkpoint."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

from shoal import _native
from shoal.utils.logging import logger


@dataclasses.dataclass
class _State:
    configured: bool = False
    inputs_on_host: bool = False


_state = _State()


def configure(
    mpu_: object = None,
    deepspeed_config: dict[str, Any] | str | os.PathLike[str] | None = None,
    partition_activations: bool | None = None,
    contiguous_checkpointing: bool | None = None,
    num_checkpoints: int | None = None,
    checkpoint_in_cpu: bool | None = None,
    synchronize: bool | None = None,
    profile: bool | None = None,
) -> None:
    """The arguments override the config's `activation_checkpointing` section."""
    config = deepspeed_config or {}
    if not isinstance(config, dict):
        config = _native.read_config(config)
    given = {
        "partition_activations": partition_activations,
        "contiguous_memory_optimization": contiguous_checkpointing,
        "number_checkpoints": num_checkpoints,
        "cpu_checkpointing": checkpoint_in_cpu,
        "synchronize_checkpoint_boundary": synchronize,
        "profile": profile,
    }
    options = dict(config.get("activation_checkpointing") or {})
    options.update({name: value for name, value in given.items() if value is not None})
    _state.configured = True
    _state.inputs_on_host = bool(options.pop("cpu_checkpointing", False))
    if unused := [name for name, value in options.items() if value]:
        logger.warning("these options of activation checkpointing have no effect: %s", ", ".join(unused))


def is_configured() -> bool:
    return _state.configured


def reset() -> None:
    """DeepSpeed frees its contiguous buffers here. Shoal has none."""


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Calls the function, keeps only its inputs, and calls it again in backward with the same randomness."""
    with torch.autograd.graph.save_on_cpu() if _state.inputs_on_host else contextlib.nullcontext():
        return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **kwargs)


non_reentrant_checkpoint = checkpoint
