"""Stage 3's contexts: sharding a model as it is built, and gathering its parameters."""

import contextlib
import warnings
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
from torch import nn
from torch.nn.modules import module as all_modules
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from shoal import _native, comm
from shoal._engine import config as configs
from shoal._engine import consolidated, parameters, precision, weights
from shoal._engine.hooks import Hooks
from shoal._engine.parameters import ZeroParamStatus

__all__ = ["GatheredParameters", "Init", "ZeroParamStatus", "register_external_parameter"]


class _Window(TorchDispatchMode):  # type: ignore[misc]
    """Keeps the newest few parameters whole, and brings back an older one when an operation touches it.

    So constructors may initialize any parameter at any time, and the model is the one that rank 0 would
    have built without sharding.
    """

    _SIZE = 8

    def __init__(self, dtype: torch.dtype | None, on_host: bool) -> None:
        super().__init__()
        self._dtype, self._on_host = dtype, on_host
        self._whole: dict[nn.Parameter, None] = {}  # Oldest first.
        self._released: dict[int, nn.Parameter] = {}  # By storage, so that views are found too.
        self._owners: dict[nn.Module, None] = {}
        self._added: list[nn.Parameter] = []

    def add(self, owner: nn.Module, new: Iterable[nn.Parameter]) -> None:
        self._owners[owner] = None
        for parameter in new:
            if (
                not parameters.is_sharded(parameter)
                and parameters.can_shard(parameter)
                and not parameter.is_meta
            ):
                parameters.add_ds_attributes(parameter)
                self._added.append(parameter)
                self._whole[parameter] = None
                self.shrink(self._SIZE)

    def finish(self) -> None:
        """Shards the rest, and sets dtypes. Only now is it known which parameters the model keeps in fp32."""
        kept = {one for owner in self._owners for one in precision.named_by(owner, self._dtype)}
        self.shrink(0)
        for parameter in self._added:
            dtype = torch.float32 if parameter in kept else self._dtype
            if dtype not in (None, parameter.dtype):
                parameters.cast_sharded(parameter, dtype)

    def shrink(self, size: int) -> None:
        while len(self._whole) > size:
            del self._whole[parameter := next(iter(self._whole))]
            earlier = parameters.sharded_tensors.get(parameter)
            if earlier is not None and earlier.holds(parameter):
                earlier.reshard()
            else:
                # Vectors are small, so they keep their precision until `finish` knows whether they need it.
                parameters.shard(parameter, self._dtype if parameter.ndim > 1 else None, self._on_host)
            if parameter in parameters.sharded_tensors:
                self._released[_native.storage_of(parameter)] = parameter

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tensors = [] if operation.is_view else [x for x in tree_leaves((args, kwargs)) if torch.is_tensor(x)]
        touched = [
            self._released.pop(key) for key in map(_native.storage_of, tensors) if key in self._released
        ]
        for parameter in touched:
            parameters.sharded_tensors[parameter].unshard()
            self._whole[parameter] = None
        result = operation(*args, **(kwargs or {}))
        if touched:
            self.shrink(max(self._SIZE, len(touched)))
        return result


class Init(contextlib.ContextDecorator):
    """Shards the parameters that are made within it, or those of `module` at once. Collective.

    They take `dtype`, else the 16-bit dtype that the config enables, else stay as they are made.
    """

    _window: ClassVar[_Window | None] = None

    def __init__(
        self,
        module: nn.Module | None = None,
        data_parallel_group: Any = None,
        mem_efficient_linear: bool = True,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: Any = None,
        config: Any = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        mpu: Any = None,
    ) -> None:
        self._enabled = enabled
        self._exits: list[contextlib.ExitStack] = []
        if not enabled:
            return
        comm.init_distributed()
        weights.install()
        if mpu is not None or data_parallel_group not in (None, torch.distributed.group.WORLD):
            raise NotImplementedError(
                "Shoal's zero.Init shards over all ranks; remove mpu and data_parallel_group"
            )
        keys = configs.read(config_dict_or_path or config or {})
        offload = configs.section(configs.section(keys, "zero_optimization"), "offload_param")
        self._dtype = dtype or configs.half_dtype(keys)
        self._on_host = (remote_device or offload.get("device")) in ("cpu", "nvme")
        if module is not None:
            window = _Window(self._dtype, self._on_host)
            for owner in module.modules():
                window.add(owner, owner.parameters(recurse=False))
            window.finish()

    def __enter__(self) -> "Init":
        self._exits.append(stack := contextlib.ExitStack())
        if not self._enabled or Init._window is not None:
            return self
        window = Init._window = _Window(self._dtype, self._on_host)
        stack.push(self._finish)
        stack.enter_context(window)
        # A module that was copied brings parameters that were never registered.
        stack.enter_context(
            all_modules.register_module_module_registration_hook(
                lambda owner, name, child: None if child is None else window.add(owner, child.parameters())
            )
        )
        stack.enter_context(
            all_modules.register_module_parameter_registration_hook(
                lambda owner, name, new: window.add(owner, [new])
            )
        )
        return self

    def __exit__(self, *failure: Any) -> None:
        self._exits.pop().__exit__(*failure)

    @staticmethod
    def _finish(failure: type | None, *_: Any) -> None:
        window, Init._window = Init._window, None
        if window is not None and failure is None:
            window.finish()


class GatheredParameters:
    """Makes stage 3 parameters whole within it, and leaves others alone. Collective.

    Edits are kept only if `modifier_rank` names the rank that makes them.
    """

    def __init__(
        self,
        params: torch.Tensor | Iterable[torch.Tensor],
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        listed: Any = params if isinstance(params, Iterable) and not torch.is_tensor(params) else [params]
        given: Iterable[nn.Parameter] = listed if enabled else []
        # Sorted, so that every rank gathers in the same order even if it was given a set.
        self._parameters = sorted(set(filter(parameters.is_sharded, given)), key=lambda p: p.ds_id)
        self._modifier_rank = modifier_rank
        if fwd_module is not None:
            for parameter in self._parameters:
                register_external_parameter(fwd_module, parameter)

    def __enter__(self) -> None:
        if Init._window is not None and self._parameters:
            Init._window.shrink(0)
        for parameter in self._parameters:
            parameters.gather(parameter)

    def __exit__(self, failure: type | None, *_: Any) -> None:
        with contextlib.ExitStack() as stack:
            for parameter in self._parameters:
                stack.callback(parameters.release, parameter)
            if self._modifier_rank is not None and failure is None:
                consolidated.invalidate()
                for parameter in self._parameters:
                    parameters.keep_edits(parameter, self._modifier_rank)
            elif failure is None and any(map(parameters.would_lose_edits, self._parameters)):
                warnings.warn(
                    "edits inside GatheredParameters are discarded; to keep them, pass modifier_rank",
                    stacklevel=2,
                )


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Has a parameter that `module` uses but does not own gathered whenever the module is called."""
    if not isinstance(parameter, nn.Parameter):
        raise _native.InputError(
            f"an external parameter must be an nn.Parameter, not {type(parameter).__name__}"
        )
    known = vars(module).setdefault("_external_parameters", [])
    if any(other is parameter for other in known):
        return
    known.append(parameter)
    place = _native.place_of(parameter)
    if place and place[0].releases_weights:
        Hooks.of(place[0]).attach(module, [place[0].unit_of(place[1])])
