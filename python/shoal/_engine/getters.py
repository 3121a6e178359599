"""The getters of DeepSpeed's engine that only report a setting."""

import types
from typing import Any

import torch
import torch.distributed as dist

from shoal._dtypes import DTYPES
from shoal._engine.config import Config, section
from shoal._engine.offload_states import OffloadDeviceEnum
from shoal._engine.rules import Rules


class Getters:
    """A mixin of DeepSpeedEngine, which sets these attributes."""

    global_rank: int
    _config: Config
    _rules: Rules | None

    mpu = None
    has_moe_layers = pipeline_parallelism = False
    sequence_parallel_size = 1

    def _is_off(self) -> bool:
        return False

    # The features that Shoal lacks.
    autotuning_enabled = curriculum_learning_enabled = data_efficiency_enabled = _is_off
    flops_profiler_enabled = is_deepcompile_active = is_deepcompile_enabled = random_ltd_enabled = _is_off

    # Ranks

    @property
    def mp_world_size(self) -> int:
        return self._config.settings.tensor_parallel

    @property
    def data_parallel_group(self) -> Any:
        if self.mp_world_size > 1:
            raise NotImplementedError(
                "under AutoTP, Shoal has no torch group of the data-parallel ranks; make one with "
                "torch.distributed.new_group from the ranks with equal get_tensor_parallel_rank()"
            )
        return dist.group.WORLD

    def get_data_parallel_rank(self) -> int:
        return self.global_rank // self.mp_world_size

    def get_tensor_parallel_rank(self) -> int:
        return self.global_rank % self.mp_world_size

    get_model_parallel_rank = get_tensor_parallel_rank

    # The optimizer and the scheduler

    @property
    def basic_optimizer(self) -> torch.optim.Optimizer | None:
        return None if self._rules is None else self._rules.optimizer

    def optimizer_name(self) -> str | None:
        return None if self._rules is None else self._rules.name

    def optimizer_params(self) -> dict[str, Any] | None:
        return section(self._config.given, "optimizer").get("params")

    def get_mom(self) -> list[Any]:
        groups = [] if self._rules is None else self._rules.optimizer.param_groups
        return [group.get("betas", group.get("momentum", 0.0)) for group in groups]

    def scheduler_name(self) -> str | None:
        return self._config.scheduler.get("type")

    def scheduler_params(self) -> dict[str, Any] | None:
        return self._config.scheduler.get("params")

    # Precision

    def get_data_types(self) -> tuple[torch.dtype, torch.dtype]:
        """The dtypes of the weights and of the accumulated gradients."""
        return DTYPES[self._config.settings.dtype], torch.float32

    def loss_scale(self) -> float:
        """The config's value, where 0 means dynamic. The optimizer's `loss_scale` is the one in use."""
        return float(section(self._config.given, "fp16").get("loss_scale") or 0)

    def dynamic_loss_scale(self) -> bool:
        return self.loss_scale() == 0

    def torch_autocast_enabled(self) -> bool:
        return self._config.autocast is not None

    def torch_autocast_dtype(self) -> torch.dtype | None:
        return self._config.autocast

    # Offload

    def zero_offload_optimizer(self) -> types.SimpleNamespace | None:
        return self._offload_section("offload_optimizer")

    def zero_offload_param(self) -> types.SimpleNamespace | None:
        return self._offload_section("offload_param")

    def zero_cpu_offload(self) -> bool:
        return getattr(self.zero_offload_optimizer(), "device", None) == OffloadDeviceEnum.cpu

    def zero_use_cpu_optimizer(self) -> bool:
        return getattr(self.zero_offload_optimizer(), "device", "none") != OffloadDeviceEnum.none

    def _offload_section(self, name: str) -> types.SimpleNamespace | None:
        keys = section(section(self._config.given, "zero_optimization"), name)
        device = OffloadDeviceEnum(str(keys.get("device")).lower())
        return types.SimpleNamespace(**keys | {"device": device}) if keys else None

    # The rest

    def wall_clock_breakdown(self) -> bool:
        return self._config.settings.wall_clock_breakdown

    def dataloader_drop_last(self) -> bool:
        return self._config.drop_last
