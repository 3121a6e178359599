"""`offload_states` and `reload_states`: freeing a GPU's memory for other work between updates."""

import enum
import functools
from collections.abc import Iterable

from shoal import _native, _world
from shoal._engine.hooks import Hooks


class OffloadDeviceEnum(str, enum.Enum):
    none = "none"
    cpu = "cpu"
    nvme = "nvme"


class OffloadStateTypeEnum(str, enum.Enum):
    optim_states = "optim_states"
    hp_params = "hp_params"
    lp_params = "lp_params"
    lp_grads = "lp_grads"
    contiguous_grad_buffer = "contiguous_grad_buffer"


class OffloadStates:
    """A mixin of the engine and of its optimizer. On a CPU everything is in host memory already."""

    _hooks: Hooks

    def offload_states(
        self,
        include: Iterable[OffloadStateTypeEnum] | None = None,
        device: OffloadDeviceEnum = OffloadDeviceEnum.cpu,
        pin_memory: bool = True,
        non_blocking: bool = False,
    ) -> None:
        """Moves this rank's masters and optimizer state to the host. It returns once they are there."""
        kinds = set(map(OffloadStateTypeEnum, OffloadStateTypeEnum if include is None else include))
        if OffloadDeviceEnum(device) == OffloadDeviceEnum.nvme:
            raise _native.InputError(
                'offload_states moves state only to "cpu"; for "nvme", set offload_optimizer in the config'
            )
        if device == OffloadDeviceEnum.none:
            return
        masters, states = OffloadStateTypeEnum.hp_params, OffloadStateTypeEnum.optim_states
        _native.offload_states(self._hooks.engine, masters in kinds, states in kinds)
        if kinds - {masters, states} and _world.device().type != "cpu":
            _note_what_stays()

    def reload_states(self, non_blocking: bool = False) -> None:
        _native.reload_states(self._hooks.engine)


@functools.cache
def _note_what_stays() -> None:
    _native.log(
        "note: offload_states moves the masters and the optimizer's state. Weights and gradients stay on the "
        "GPU; offload_param and offload_optimizer keep those on the host"
    )
