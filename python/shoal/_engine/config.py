"""Reads a DeepSpeed config. The keys that concern only Python are taken out here; C++ checks the rest."""

import contextlib
import json
import math
import os
from dataclasses import dataclass
from typing import Any

import torch

from shoal import _native, _world
from shoal._dtypes import DTYPES, dtype_name
from shoal._native import InputError

_GATHER_KEYS = ["stage3_gather_16bit_weights_on_model_save", "stage3_gather_fp16_weights_on_model_save"]
_OPTIMIZER_KEYS = ("type", "params", "legacy_fusion")
_AUTOCAST_KEYS = ("enabled", "dtype", "lower_precision_safe_modules")
_NATIVE_OPTIMIZERS = {name.lower() for name in _native.optimizer_names()}


def read(config: Any) -> dict[str, Any]:
    """Takes a dict, or the path of a file."""
    if isinstance(config, dict):
        return config
    if not isinstance(config, str | os.PathLike):
        raise InputError(f"the config must be a dict or the path of a file, not {type(config).__name__}")
    return _native.read_config(config)


def half_dtype(config: dict[str, Any]) -> torch.dtype | None:
    """The 16-bit dtype that the config enables, if any. A value of "auto" counts as off."""
    for name in ("bf16", "bfloat16", "fp16"):
        if is_on(section(config, name).get("enabled"), f"{name}.enabled"):
            return DTYPES[dtype_name(name)]
    return None


def is_on(value: Any, key: str, *, if_auto: bool = False) -> bool:
    """Reads a boolean setting as the C++ parser does."""
    word = str(value).lower()
    if word in ("true", "1", "1.0", "yes", "on"):
        return True
    if word not in ("false", "0", "0.0", "no", "off", "none", "auto"):
        raise InputError(f"config: {key} is {json.dumps(value, default=str)}, but must be true or false")
    return if_auto and word == "auto"


def section(config: dict[str, Any], name: str) -> dict[str, Any]:
    value = config.get(name)
    return value if isinstance(value, dict) else {}


def _take_section(config: dict[str, Any], name: str) -> dict[str, Any]:
    """Removes and returns a section that only Python reads."""
    value = config.pop(name, None) or {}
    if not isinstance(value, dict):
        raise InputError(f"config: {name} is {json.dumps(value)}, but must be a section such as {{...}}")
    return value


def _checked(name: str, keys: dict[str, Any], *known: str) -> dict[str, Any]:
    """Refuses unknown keys in a section that only Python reads, since a typo would change the result."""
    for key, value in keys.items():
        if (
            key not in known
            and value is not None
            and key != "comment"
            and not key.startswith(("_", "#", "//"))
        ):
            raise InputError(f'config: unknown key "{name}.{key}"; the section takes {", ".join(known)}')
    return keys


@dataclass
class Config:
    given: dict[str, Any]
    settings: _native.Settings
    scheduler: dict[str, Any]
    has_optimizer: bool
    torch_optimizer: dict[str, Any] | None  # The optimizer section, if it names a class with no native rule.
    autocast: torch.dtype | None
    casts_inputs: bool
    gathers_on_save: bool
    leaves: dict[str, Any]
    persistent_elements: float  # At stage 3, a parameter of at most this size stays whole...
    all_persistent_elements: float  # ...until they add up to this.
    drop_last: bool


def resolve(given: dict[str, Any], ranks: int, *, replaces_optimizer: bool) -> Config:
    rest = json.loads(json.dumps(given, default=str))
    _take_section(rest, "wandb")  # For the monitor.
    rest.pop("activation_checkpointing", None)  # For checkpointing.configure.
    optimizer = section(rest, "optimizer")
    kind = str(optimizer.get("type"))
    from_torch = kind.lower() not in _NATIVE_OPTIMIZERS and isinstance(getattr(torch.optim, kind, None), type)
    if replaces_optimizer or from_torch:
        rest.pop("optimizer", None)
    _drop_batch_of_all_ranks(rest, ranks)
    zero = section(rest, "zero_optimization")
    names = [name for key in _GATHER_KEYS for name in (key, key.removeprefix("stage3_"))]
    gathers = [is_on(zero.pop(name, None), f"zero_optimization.{name}", if_auto=True) for name in names]
    own: dict[str, Any] = {
        "scheduler": _checked("scheduler", _take_section(rest, "scheduler"), "type", "params"),
        "has_optimizer": bool(optimizer),
        "torch_optimizer": _checked("optimizer", optimizer, *_OPTIMIZER_KEYS) if from_torch else None,
        "autocast": _autocast_dtype(
            _checked("torch_autocast", _take_section(rest, "torch_autocast"), *_AUTOCAST_KEYS)
        ),
        "casts_inputs": is_on(section(rest, "fp16").pop("auto_cast", False), "fp16.auto_cast"),
        "gathers_on_save": any(gathers),
        "leaves": _take_section(zero, "leaf_module"),
        "persistent_elements": _threshold(zero, "param_persistence_threshold", 1e5),
        "all_persistent_elements": _threshold(zero, "model_persistence_threshold", math.inf),
        "drop_last": is_on(rest.pop("dataloader_drop_last", False), "dataloader_drop_last"),
    }
    config = Config(given, _native.resolve_settings(json.dumps(rest), ranks), **own)
    config.casts_inputs &= config.settings.dtype == "fp16"
    if config.autocast == torch.float16 and config.settings.dtype != "fp16":
        config.settings.scale_loss_as_amp()
    return config


def _threshold(zero: dict[str, Any], key: str, default: float) -> float:
    for name in (f"stage3_{key}", key):
        if (value := zero.pop(name, None)) not in (None, "auto"):
            with contextlib.suppress(TypeError, ValueError):
                if (elements := float(value)) >= 0:
                    return elements
            raise InputError(
                f"config: zero_optimization.{name} is {json.dumps(value)}, but must be 0 or more"
            )
    return default


def _drop_batch_of_all_ranks(config: dict[str, Any], ranks: int) -> None:
    """transformers counts tensor-parallel ranks in train_batch_size. The other two batch keys are right."""
    rows, passes = config.get("train_micro_batch_size_per_gpu"), config.get("gradient_accumulation_steps")
    if (
        isinstance(rows, int)
        and isinstance(passes, int)
        and config.get("train_batch_size") == rows * passes * ranks
    ):
        del config["train_batch_size"]


def _autocast_dtype(keys: dict[str, Any]) -> torch.dtype | None:
    if not is_on(keys.get("enabled"), "torch_autocast.enabled"):
        return None
    given = keys.get("dtype") or torch.get_autocast_dtype(_world.device().type)
    with contextlib.suppress(InputError):
        if (name := dtype_name(given)) != "fp32":
            return DTYPES[name]
    raise InputError(f'config: torch_autocast.dtype is "{given}"; use bfloat16 or float16')
