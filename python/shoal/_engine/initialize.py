"""Makes an engine of a model, a config, and whichever of optimizer, scheduler and data the user brings."""

import argparse
import functools
import os
from typing import Any

import torch
from torch import nn

from shoal import _autotp, _kernels, _native, _world, comm, monitor
from shoal._engine import config as configs
from shoal._engine import untrained
from shoal._engine.engine import DeepSpeedEngine
from shoal._engine.loader import DeepSpeedDataLoader
from shoal._engine.optimizers import EngineOptimizer, detach_from_engine
from shoal._engine.rules import ConfiguredOptimizer, Rules, roles_of
from shoal._engine.sharding import shard
from shoal._native import InputError
from shoal.runtime import lr_schedules


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("DeepSpeed")
    group.add_argument("--deepspeed", action="store_true", help="For the script's own use")
    group.add_argument("--deepspeed_config", help="A DeepSpeed config file")
    group.add_argument("--deepscale", action="store_true", help="The old name of --deepspeed")
    group.add_argument("--deepscale_config", help="The old name of --deepspeed_config")
    return parser


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Any = None,
    config: Any = None,
    mesh_param: Any = None,
    config_params: Any = None,
) -> tuple[DeepSpeedEngine, EngineOptimizer | None, DeepSpeedDataLoader | None, Any]:
    """Returns the engine, its optimizer, a loader of `training_data` and the scheduler. Collective."""
    if not isinstance(model, nn.Module):
        raise InputError(f"initialize needs a torch.nn.Module as `model`, not {type(model).__name__}")
    if mpu is not None or mesh_param is not None:
        raise NotImplementedError("Shoal takes no mpu or mesh_param; for tensor parallelism, set autotp_size")
    if isinstance(model, DeepSpeedEngine):
        model = model.module
    _world.use_gpu(getattr(args, "device_rank", None))
    given = _autotp.merge_recorded(model, configs.read(_one_config(args, config, config_params)))
    comm.init_distributed(distributed_port=distributed_port, dist_init_required=dist_init_required)
    resolved = configs.resolve(given, _world.world().size, replaces_optimizer=optimizer is not None)
    if _world.device().type == "cpu" and os.environ.get("SHOAL_HOST_ARENA") != "0":
        _native.use_host_arena()

    optimizer = _make_optimizer(model, optimizer, model_parameters, resolved)
    lr_scheduler = _make_scheduler(lr_scheduler, optimizer, resolved)
    curves = monitor.from_config(given, resolved.settings)
    rules = None if optimizer is None else Rules(detach_from_engine(optimizer))
    sharding = functools.partial(
        shard, model, resolved, rules, _steps_per_epoch(training_data, resolved.settings)
    )
    hooks = sharding()
    _native.trim_host_heap()
    untrained.watch_other_optimizers()
    _kernels.install(model)
    engine = DeepSpeedEngine(model, resolved, hooks, rules, lr_scheduler, curves, sharding)
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data, collate_fn=collate_fn)
    return engine, engine.optimizer, engine.training_dataloader, lr_scheduler


def _one_config(args: Any, *arguments: Any) -> Any:
    flags = [getattr(args, name, None) for name in ("deepspeed_config", "deepscale_config")]
    given = [config for config in (*arguments, *flags) if config is not None]
    if len(given) != 1:
        raise InputError(
            f"initialize needs one config but has {len(given)}; give either `config` or args.deepspeed_config"
        )
    return given[0]


def _make_optimizer(model: nn.Module, given: Any, params: Any, config: configs.Config) -> Any:
    if isinstance(given, EngineOptimizer):  # Of an earlier engine.
        given = given.optimizer
    if given is not None and config.has_optimizer:
        _native.log("note: the optimizer that was passed to initialize replaces the config's")
    if isinstance(given, torch.optim.Optimizer):
        return given
    params = list(model.parameters() if params is None else params)
    if callable(given):
        return given(params)
    if given is not None:
        raise InputError(
            f"the optimizer must be a torch Optimizer or make one, but is a {type(given).__name__}"
        )
    if config.torch_optimizer is not None:
        return getattr(torch.optim, config.torch_optimizer["type"])(
            params, **config.torch_optimizer.get("params", {})
        )
    return (
        ConfiguredOptimizer(params, *config.settings.optimizer, roles_of(model))
        if config.has_optimizer
        else None
    )


def _make_scheduler(given: Any, optimizer: Any, config: configs.Config) -> Any:
    if given is not None:
        return given(optimizer) if callable(given) and not hasattr(given, "step") else given
    if not config.scheduler or optimizer is None:
        return None
    return lr_schedules.from_config(
        optimizer, str(config.scheduler.get("type", "")), config.scheduler.get("params") or {}
    )


def _steps_per_epoch(data: Any, settings: _native.Settings) -> int:
    """For ZenFlow; 0 if it is not known."""
    rows = settings.micro_batch * settings.grad_accum * _world.world().size // settings.tensor_parallel
    return -(-len(data) // rows) if hasattr(data, "__len__") else 0
