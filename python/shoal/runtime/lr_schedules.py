"""DeepSpeed's five schedulers, on the C++ schedules that `shoal train` uses."""

import inspect
import json
from typing import Any

import torch

from shoal import _native

VALID_LR_SCHEDULES = ["LRRangeTest", "OneCycle", "WarmupLR", "WarmupDecayLR", "WarmupCosineLR"]

Rates = float | list[float]  # One for all groups, or one for each.


class _Scheduler:
    """Writes each group's rate, and under OneCycle its betas. The step count is its whole state."""

    def __init__(self, name: str, optimizer: Any, last_batch_iteration: int, **params: Any) -> None:
        self.optimizer = optimizer
        self._cycles_betas = bool(params.get("cycle_momentum")) and all(
            "betas" in group for group in optimizer.param_groups
        )
        self._schedules = [
            self._schedule(name, params, index) for index in range(len(optimizer.param_groups))
        ]
        self.step(last_batch_iteration)

    def _schedule(self, name: str, params: dict[str, Any], index: int) -> _native.Schedule:
        groups = self.optimizer.param_groups
        own = {}
        for key, value in params.items():
            if isinstance(value, list | tuple):
                if len(value) != len(groups):
                    raise _native.InputError(f"{key} has {len(value)} values for {len(groups)} groups")
                value = value[index]
            if value is not None:
                own[key] = value
        # Muon's rate is far from AdamW's, so bounds given once for both are scaled for Muon's groups.
        rates = {bool(group.get("use_muon")): float(group["lr"]) for group in [*groups, groups[index]]}
        is_mixed = len(rates) == 2 and not any(isinstance(value, list | tuple) for value in params.values())
        return _native.Schedule(
            json.dumps({"scheduler": {"type": name, "params": own}}),
            lr=rates[False] if is_mixed else float(groups[index]["lr"]),
            muon_lr=rates[True] if is_mixed else None,
            for_muon=is_mixed and bool(groups[index].get("use_muon")),
        )

    def get_lr(self) -> list[float]:
        return [schedule.at(self.last_batch_iteration + 1)[0] for schedule in self._schedules]

    def get_last_lr(self) -> list[float]:
        return self.get_lr()

    def get_mom(self) -> list[tuple[float, float]] | None:
        if not self._cycles_betas:
            return None
        return [schedule.at(self.last_batch_iteration + 1)[1] for schedule in self._schedules]

    def step(self, last_batch_iteration: int | None = None) -> None:
        if last_batch_iteration is None:
            last_batch_iteration = self.last_batch_iteration + 1
        self.last_batch_iteration: int = last_batch_iteration
        # As in DeepSpeed, a group that was added later keeps its own rate.
        for group, schedule in zip(self.optimizer.param_groups, self._schedules, strict=False):
            group["lr"], betas = schedule.at(last_batch_iteration + 1)
            if self._cycles_betas:
                group["betas"] = betas

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, sd: dict[str, int]) -> None:
        self.step(sd["last_batch_iteration"])


def _arguments(variables: dict[str, Any]) -> dict[str, Any]:
    """A constructor's arguments, from its `locals()`. They are named as the config's keys are."""
    return {name: value for name, value in variables.items() if name not in ("self", "__class__")}


class WarmupLR(_Scheduler):
    def __init__(
        self,
        optimizer: Any,
        warmup_min_lr: Rates = 0.0,
        warmup_max_lr: Rates | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__("WarmupLR", **_arguments(locals()))


class WarmupDecayLR(_Scheduler):
    def __init__(
        self,
        optimizer: Any,
        total_num_steps: int,
        warmup_min_lr: Rates = 0.0,
        warmup_max_lr: Rates | None = None,  # 0.001, with a warning if that is not the optimizer's rate.
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__("WarmupDecayLR", **_arguments(locals()))


class WarmupCosineLR(_Scheduler):
    def __init__(
        self,
        optimizer: Any,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 0.0001,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__("WarmupCosineLR", **_arguments(locals()))


class OneCycle(_Scheduler):
    def __init__(
        self,
        optimizer: Any,
        cycle_min_lr: Rates,
        cycle_max_lr: Rates,
        decay_lr_rate: float = 0.0,
        cycle_first_step_size: int = 2000,
        cycle_second_step_size: int | None = None,
        cycle_first_stair_count: int = 0,
        cycle_second_stair_count: int | None = None,
        decay_step_size: int = 0,
        cycle_momentum: bool = True,
        cycle_min_mom: Rates = 0.8,
        cycle_max_mom: Rates = 0.9,
        decay_mom_rate: float = 0.0,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__("OneCycle", **_arguments(locals()))


class LRRangeTest(_Scheduler):
    def __init__(
        self,
        optimizer: Any,
        lr_range_test_min_lr: Rates = 1e-3,
        lr_range_test_step_size: int = 2000,
        lr_range_test_step_rate: float = 1.0,
        lr_range_test_staircase: bool = False,
        last_batch_iteration: int = -1,
    ) -> None:
        super().__init__("LRRangeTest", **_arguments(locals()))


def from_config(optimizer: Any, name: str, params: dict[str, Any]) -> Any:
    """The scheduler that a config's section names: one of these, or one of torch's."""
    name = next((own for own in VALID_LR_SCHEDULES if own.lower() == name.lower()), name)
    kind = globals()[name] if name in VALID_LR_SCHEDULES else getattr(torch.optim.lr_scheduler, name, None)
    if not callable(kind):
        raise _native.InputError(
            f'scheduler.type is "{name}"; use one of {", ".join(VALID_LR_SCHEDULES)}, '
            "or a class of torch.optim.lr_scheduler"
        )
    try:
        inspect.signature(kind).bind(optimizer, **params)
    except TypeError as error:
        raise _native.InputError(f"scheduler.params do not suit {name}: {error}") from None
    return kind(optimizer, **params)
