"""`init_inference`: a torch model, cast and split among ranks, for forward passes and `generate`."""

import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from shoal import _autotp, _kernels, _native, _stored_weights, _world, comm
from shoal._dtypes import DTYPES, dtype_name
from shoal._engine import parameters
from shoal._engine.sharding import move_buffers
from shoal.utils.logging import log_dist

# Shoal runs the model's own layers, finds those to split by itself, and splits them before moving them.
_WITHOUT_EFFECT = {
    *("replace_with_kernel_inject", "kernel_inject", "replace_method", "injection_policy", "injection_dict"),
    *("max_out_tokens", "max_tokens", "min_out_tokens", "min_tokens", "keep_module_on_host", "return_tuple"),
    *("triangular_masking", "tm", "enable_cuda_graph", "use_triton", "triton_autotune", "set_empty_params"),
}


class InferenceEngine(nn.Module):  # type: ignore[misc]
    """Unknown attributes, such as `generate` and `config`, are the model's."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self.eval()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return self.module(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        module = super().__getattr__("module")
        return module if name == "module" else getattr(module, name)


def init_inference(
    model: nn.Module, config: dict[str, Any] | str | os.PathLike[str] | None = None, **kwargs: Any
) -> InferenceEngine:
    """Changes the model in place. A model on the meta device gets its values from `checkpoint`."""
    options = _merge(config, kwargs)
    dtype = DTYPES[dtype_name(options.pop("dtype", "fp16"))]
    section = _tensor_parallel_section(options)
    stored = _open_checkpoint(options.pop("checkpoint", None), Path(options.pop("base_dir", None) or ""))
    if unknown := sorted(name for name, value in options.items() if value and name not in _WITHOUT_EFFECT):
        raise NotImplementedError(
            f"Shoal's init_inference does not have {', '.join(unknown)}; it takes dtype, tensor_parallel and "
            "checkpoint. For quantized weights, use shoal.mii.pipeline"
        )
    if unused := sorted(name for name, value in options.items() if value):
        log_dist(f"note: these options of init_inference have no effect: {', '.join(unused)}", [0])

    parameters.require_not_tensor_parallel(model)
    read = _find_values(model, stored, dtype)
    if section["autotp_size"] > 1:
        comm.init_distributed()
        settings = _native.resolve_settings(json.dumps({"tensor_parallel": section}), dist.get_world_size())
        group = _world.world().split(dist.get_rank() // section["autotp_size"], "the tensor-parallel groups")
        _autotp.apply(model, settings, group, read)
        _share_seed(group)
    else:
        for parameter in model.parameters():
            _autotp.set_value(parameter, read(parameter))
    _fill_buffers(model, stored, dtype)
    move_buffers(model, dtype)
    _kernels.install(model.to(_world.device()))
    return InferenceEngine(model)


def _merge(config: dict[str, Any] | str | os.PathLike[str] | None, kwargs: dict[str, Any]) -> dict[str, Any]:
    given = config if isinstance(config, dict) else _native.read_config(config) if config else {}
    for name in given.keys() & kwargs.keys():
        if given[name] != kwargs[name]:
            raise _native.InputError(
                f"{name} is {given[name]} in the config and {kwargs[name]} as an argument"
            )
    return given | kwargs


def _tensor_parallel_section(options: dict[str, Any]) -> dict[str, Any]:
    """Takes its keys out of `options`, and spells them as a training config does."""
    section = {**(options.pop("tp", None) or {}), **(options.pop("tensor_parallel", None) or {})}
    size = max(section.pop("tp_size", 1), options.pop("mp_size", 1))
    return section | {"autotp_size": size if section.pop("enabled", True) else 1}


def _open_checkpoint(checkpoint: Any, base: Path) -> _stored_weights.Readers:
    """Takes a folder, a file of weights, or DeepSpeed's list of such files as a dict or a JSON file."""
    if checkpoint is None:
        return {}
    if not isinstance(checkpoint, dict):
        path = base / checkpoint
        if path.suffix != ".json":
            return _stored_weights.open_files(_stored_weights.weight_files(path) if path.is_dir() else [path])
        checkpoint = _native.read_config(path)
    if not isinstance(checkpoint.get("checkpoints"), list) or checkpoint.get("parallelization") == "tp":
        raise _native.InputError('checkpoint must list files of whole tensors under "checkpoints"')
    folder = base / checkpoint.get("base_dir", "")
    return _stored_weights.open_files(folder / name for name in checkpoint["checkpoints"])


def _find_values(
    model: nn.Module, stored: _stored_weights.Readers, dtype: torch.dtype
) -> Callable[[nn.Parameter], Tensor]:
    """Checks that every parameter has a source, and returns what reads one."""
    prefix = getattr(model, "base_model_prefix", "") + "."  # Some files hold the base model alone.
    sources: dict[nn.Parameter, Any] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if reader := stored.get(name) or stored.get(name.removeprefix(prefix)):
            sources.setdefault(parameter, (name, reader))
    for name, parameter in model.named_parameters():
        if stored and parameter not in sources:
            raise _native.InputError(f"the checkpoint has no {name}; load this model with from_pretrained")
        if not stored and parameter.is_meta:
            raise _native.InputError(f"{name} is on the meta device; give the model's folder as `checkpoint`")
    return functools.partial(_read, sources, dtype)


def _read(sources: dict[nn.Parameter, Any], dtype: torch.dtype, parameter: nn.Parameter) -> Tensor:
    value = parameter.detach()
    if parameter in sources:
        name, reader = sources[parameter]
        value = reader()
        if value.shape != parameter.shape:
            raise _native.InputError(
                f"{name} is {list(value.shape)} in the checkpoint, but {list(parameter.shape)} in the model"
            )
    return value.to(dtype) if value.is_floating_point() else value


def _fill_buffers(model: nn.Module, stored: _stored_weights.Readers, dtype: torch.dtype) -> None:
    for prefix, module in model.named_modules():
        buffers = {name.rpartition(".")[2]: name for name, _ in module.named_buffers(prefix, recurse=False)}
        computed = [
            key for key, name in buffers.items() if name not in stored and getattr(module, key).is_meta
        ]
        for key in computed:
            setattr(module, key, torch.full(getattr(module, key).shape, torch.nan))
        # A buffer that belongs in the files must come from them.
        if (
            computed
            and set(computed) <= module._non_persistent_buffers_set
            and hasattr(model, "_init_weights")
        ):
            _compute_buffers(model, module)
        if missing := [key for key in computed if getattr(module, key).isnan().any()]:
            raise _native.InputError(
                f"the buffer {prefix}.{missing[0]} is on the meta device and not in the checkpoint; build "
                "the model inside OnDevice, which leaves computed buffers real"
            )
        for key, name in buffers.items():
            if name in stored:
                own = getattr(module, key).dtype  # If it has 16 bits, it was made in the parameters' dtype.
                setattr(module, key, stored[name]().to(dtype if own in (torch.half, torch.bfloat16) else own))


def _compute_buffers(model: nn.Module, module: nn.Module) -> None:
    """transformers computes buffers such as RoPE's while it resets a module, so the parameters are hidden."""
    shown = {part: part._parameters for part in module.modules()}
    try:
        for part, own in shown.items():
            part._parameters = {name: one if one is None else one.to("meta") for name, one in own.items()}
        with torch.no_grad():
            model._init_weights(module)
    finally:
        for part, own in shown.items():
            part._parameters = own


def _share_seed(group: _native.Communicator) -> None:
    """The ranks of a group must sample the same tokens."""
    seed = torch.randint(2**62, (1,), device="cpu")
    group.broadcast(seed, 0, "the seed")
    torch.manual_seed(int(seed))
