"""An engine's checkpoints. C++ saves the sharded tensors; buffers and the client's state are pickled."""

import argparse
import datetime
import json
import os
import pathlib
import pickle
import types
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from shoal import _native, _world
from shoal._engine import consolidated
from shoal._native import InputError

if TYPE_CHECKING:
    from shoal._engine.engine import DeepSpeedEngine

_CLIENT, _BUFFERS = "client.pt", "buffers.pt"
_HARMLESS_CLASSES = [argparse.Namespace, types.SimpleNamespace, pathlib.PosixPath, datetime.timedelta]
_DEEPSPEED_MODEL_FILES = ["mp_rank_00_model_states.pt", "zero_pp_rank_0_mp_rank_00_model_states.pt"]
_DEEPSPEED_OWN_KEYS = {"module", "optimizer", "lr_scheduler", "sparse_tensor_module_names", "skipped_steps"}


def _split_state(engine: "DeepSpeedEngine") -> tuple[dict[str, int], dict[str, Any]]:
    """Splits the model's state dict into the engine's parameters, as indices, and the other entries."""
    index_of = {id(tensor): index for index, tensor in enumerate(engine._native.tensors)}
    entries = engine.module.state_dict(keep_vars=True)
    managed = {name: index_of[id(value)] for name, value in entries.items() if id(value) in index_of}
    others = {name: value for name, value in entries.items() if name not in managed}
    return managed, {
        name: value.detach().cpu() if torch.is_tensor(value) else value for name, value in others.items()
    }


def whole_state(engine: "DeepSpeedEngine", exclude_frozen: bool) -> dict[str, Any] | None:
    """Collective. Returns the full state dict in host memory on rank 0, and None on the other ranks."""
    managed, others = _split_state(engine)
    tensors = engine._native.tensors
    wanted = dict.fromkeys(i for i in managed.values() if tensors[i].requires_grad or not exclude_frozen)
    for index in wanted:
        whole = engine._native.gather_weight(index, 0)
        wanted[index] = None if whole is None else whole.cpu()
    if engine.global_rank != 0:
        return None
    return {name: wanted[index] for name, index in managed.items() if index in wanted} | others


def _dump(value: Any, path: Path) -> None:
    with path.open("wb") as file:
        torch.save(value, file)
        file.flush()
        os.fsync(file.fileno())


def save_whole_state(engine: "DeepSpeedEngine", path: Path, exclude_frozen: bool) -> None:
    if (state := whole_state(engine, exclude_frozen)) is not None:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_name(f".{path.name}.partial")
        try:
            _dump(state, partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    _world.world().barrier("saving a model")


def save(
    engine: "DeepSpeedEngine",
    parent: Path,
    tag: str,
    client_state: dict[str, Any],
    latest: bool,
    with_frozen: bool,
) -> None:
    if engine.optimizer is not None:
        engine.optimizer.write_back_state()
    managed, others = _split_state(engine)
    names, rules = engine._native.names, engine._rules
    aliases = {name: names[index] for name, index in managed.items() if name != names[index]}

    def add_files(folder: Path) -> None:
        _dump(others, folder / _BUFFERS)
        own = {
            "client_state": client_state,
            "lr_scheduler": engine.lr_scheduler and engine.lr_scheduler.state_dict(),
            **(engine.optimizer.unsharded_part() if engine.optimizer is not None else {}),
        }
        _dump(own, folder / _CLIENT)

    engine._native.save(
        parent, tag, rules.name if rules else None, with_frozen, json.dumps({"aliases": aliases}), add_files
    )
    if latest and engine.global_rank == 0:
        _native.write_file_atomically(parent / "latest", tag)
    _world.world().barrier("naming the latest checkpoint")


def load(engine: "DeepSpeedEngine", folder: Path, strict: bool, optimizer: bool) -> dict[str, Any]:
    """Loads the model and the optimizer. Returns `counters`, `lr_scheduler` and `client_state`."""
    consolidated.invalidate()
    optimizer = optimizer and engine.optimizer is not None
    if engine.optimizer is not None:
        engine.optimizer.follow_groups()
    for name in _DEEPSPEED_MODEL_FILES:
        if (folder / name).exists():
            return _load_deepspeed(engine, folder / name, strict, optimizer)
    rules = engine._rules
    state = json.loads(engine._native.load(folder, strict, optimizer, rules.name if rules else ""))
    own = _read(folder / _CLIENT) if (folder / _CLIENT).exists() else {}  # `shoal train` writes none.
    if (folder / _BUFFERS).exists():
        _load_others(engine, _read(folder / _BUFFERS), strict)
    if optimizer and rules and engine.optimizer is not None:
        engine.optimizer.note_loaded(own if state["settings"]["optimizer"] == rules.name else {})
    steps, applied, samples = (state["progress"][key] for key in ("step", "applied_steps", "samples"))
    return {
        "counters": (steps, steps - applied, samples),
        "lr_scheduler": own.get("lr_scheduler"),
        "client_state": {"global_steps": steps, "global_samples": samples, **own.get("client_state", {})},
    }


def read_client_state(folder: Path) -> dict[str, Any]:
    """What was given to save_checkpoint. `shoal train` has none."""
    return dict(_read(folder / _CLIENT)["client_state"]) if (folder / _CLIENT).exists() else {}


def _read(path: Path) -> Any:
    """Runs none of the pickle's code, unless the user has told torch to."""
    try:
        with torch.serialization.safe_globals(_HARMLESS_CLASSES):
            return torch.load(path, map_location="cpu", mmap=True)
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path} holds objects that could run code as they load. If you trust it, pass their classes to "
            "torch.serialization.add_safe_globals, or set TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1"
        ) from error


def _load_others(engine: "DeepSpeedEngine", stored: dict[str, Any], strict: bool) -> None:
    own = _split_state(engine)[1]
    if strict and (missing := [name for name in own if name not in stored]):
        raise InputError(
            f"the checkpoint has no {missing[0]}; build the same model, or pass load_module_strict=False"
        )
    engine.module.load_state_dict({name: stored[name] for name in own if name in stored}, strict=False)


def _load_deepspeed(
    engine: "DeepSpeedEngine", model_file: Path, strict: bool, optimizer: bool
) -> dict[str, Any]:
    stored, rules = _read(model_file), engine._rules
    if optimizer or model_file.name.startswith("zero_pp"):
        rates = engine._native.load_deepspeed(
            model_file.parent, strict, optimizer, rules.name if rules else ""
        )
        if optimizer and engine.optimizer is not None:
            engine.optimizer.note_loaded({"param_groups": [{"lr": rate} for rate in rates]})
    else:  # Below stage 3 this file has whole weights, whatever the optimizer was.
        for name, index in _split_state(engine)[0].items():
            if name in stored["module"]:
                engine._native.write(index, "master", stored["module"][name], True)
            elif strict:
                raise InputError(
                    f"{model_file} has no {name}; build the same model, or pass load_module_strict=False"
                )
    _load_others(engine, stored["module"], strict)
    return {
        "counters": (stored["global_steps"], stored["skipped_steps"], stored["global_samples"]),
        "lr_scheduler": stored.get("lr_scheduler"),
        "client_state": {key: value for key, value in stored.items() if key not in _DEEPSPEED_OWN_KEYS},
    }
