"""Reads a DeepSpeed config. The keys that concern only Python are taken out here; C++ checks the rest."""

import json
import os
from dataclasses import dataclass
from typing import Any

import torch

from shoal import _native
from shoal._native import InputError

_DTYPES = {
    **dict.fromkeys(["bf16", "bfloat16"], torch.bfloat16),
    **dict.fromkeys(["fp16", "float16", "half"], torch.float16),
}
_GATHER_KEYS = ["stage3_gather_16bit_weights_on_model_save", "stage3_gather_fp16_weights_on_model_save"]
_NATIVE_OPTIMIZERS = {name.lower() for name in _native.optimizer_names()}


def read(config: Any) -> dict[str, Any]:
    """A dict as it is, or that of a file."""
    if isinstance(config, dict):
        return config
    if not isinstance(config, str | os.PathLike):
        raise InputError(f"the config must be a dict or the path of a file, not {type(config).__name__}")
    return _native.read_config(config)


def half_dtype(config: dict[str, Any]) -> torch.dtype | None:
    """The 16-bit dtype that the config enables outright, in one that may still say "auto"."""
    sections = {name: config.get(name) for name in ("bf16", "bfloat16", "fp16")}
    enabled = [
        name for name, keys in sections.items() if isinstance(keys, dict) and keys.get("enabled") is True
    ]
    return _DTYPES[enabled[0]] if enabled else None


def section(config: dict[str, Any], name: str) -> dict[str, Any]:
    value = config.get(name)
    return value if isinstance(value, dict) else {}


@dataclass
class Config:
    given: dict[str, Any]
    settings: _native.Settings
    scheduler: dict[str, Any] | None
    has_optimizer: bool
    torch_optimizer: dict[str, Any] | None  # The optimizer section, if it names a class with no native rule.
    autocast: torch.dtype | None
    casts_inputs: bool
    gathers_on_save: bool
    leaves: dict[str, Any]
    drop_last: bool


def resolve(given: dict[str, Any], ranks: int, *, replaces_optimizer: bool) -> Config:
    rest = json.loads(json.dumps(given, default=str))
    rest.pop("wandb", None)
    rest.pop("activation_checkpointing", None)  # For checkpointing.configure.
    optimizer = section(rest, "optimizer")
    kind = str(optimizer.get("type"))
    from_torch = kind.lower() not in _NATIVE_OPTIMIZERS and isinstance(getattr(torch.optim, kind, None), type)
    if replaces_optimizer or from_torch:
        rest.pop("optimizer", None)
    _drop_batch_of_all_ranks(rest, ranks)
    zero = section(rest, "zero_optimization")
    gathers = [zero.pop(name, None) for key in _GATHER_KEYS for name in (key, key.removeprefix("stage3_"))]
    own = {
        "scheduler": rest.pop("scheduler", None),
        "has_optimizer": bool(optimizer),
        "torch_optimizer": optimizer if from_torch else None,
        "autocast": _autocast_dtype(rest.pop("torch_autocast", None) or {}),
        "casts_inputs": section(rest, "fp16").pop("auto_cast", False) is True,
        "gathers_on_save": any(value not in (None, False) for value in gathers),
        "leaves": zero.pop("leaf_module", None) or {},
        "drop_last": bool(rest.pop("dataloader_drop_last", False)),
    }
    config = Config(given, _native.resolve_settings(json.dumps(rest), ranks), **own)
    config.casts_inputs &= config.settings.dtype == "fp16"
    if config.autocast == torch.float16 and config.settings.dtype != "fp16":
        config.settings.scale_loss_as_amp()
    return config


def _drop_batch_of_all_ranks(config: dict[str, Any], ranks: int) -> None:
    """transformers multiplies by the tensor-parallel ranks too. Its two factors are what it trains with."""
    rows, passes = config.get("train_micro_batch_size_per_gpu"), config.get("gradient_accumulation_steps")
    if (
        isinstance(rows, int)
        and isinstance(passes, int)
        and config.get("train_batch_size") == rows * passes * ranks
    ):
        del config["train_batch_size"]


def _autocast_dtype(keys: dict[str, Any]) -> torch.dtype | None:
    if not keys.get("enabled"):
        return None
    name = str(keys.get("dtype") or torch.get_autocast_dtype(torch.device(_native.device_name()).type))
    if (dtype := _DTYPES.get(name.lower().removeprefix("torch."))) is None:
        raise InputError(f'config: torch_autocast.dtype is "{name}"; use bfloat16 or float16')
    return dtype
