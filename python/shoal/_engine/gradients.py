"""Makes `.grad` of an engine's parameters behave as it does in plain torch.

The engine keeps gradients in its own sharded buffers, which torch cannot see, so nn.Parameter gets a `grad`
property. For a parameter that no engine manages, the property gives torch's own. A subclass of nn.Parameter
would affect fewer objects, but torch and other libraries test for the exact type.
"""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from shoal import _native
from shoal._engine.compiler import never_compiled
from shoal._engine.foreign import is_inside_step
from shoal._engine.hooks import Hooks

_TORCH_GRAD, _TORCH_DATA = Tensor.grad, Tensor.data

# These need only the gradient's metadata, so they start no collective.
_PROPERTIES = (
    "shape ndim dtype device layout is_cpu is_cuda is_xpu is_meta is_sparse is_leaf grad_fn requires_grad"
)
_METHODS = "size dim numel nelement element_size is_floating_point is_complex requires_grad_ __len__ __hash__"
_NEEDS_NO_VALUES = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _METHODS.split()),
    torch.is_complex,
    torch.is_floating_point,
    torch.numel,
}
_DETACHES = {Tensor.detach, Tensor.detach_, _TORCH_DATA.__get__}


class ShardedGradient(Tensor):  # type: ignore[misc]
    """A parameter's gradient, which is gathered only when an operation needs its values.

    So `p.grad is None` costs nothing, and a list of all gradients takes no memory.
    """

    _parameter: nn.Parameter
    _generation: int

    def __new__(cls, parameter: nn.Parameter, generation: int) -> Any:
        gradient = Tensor._make_wrapper_subclass(
            cls, parameter.shape, dtype=torch.float32, device=parameter.device
        )
        gradient._parameter, gradient._generation = parameter, generation
        return gradient

    def _place(self) -> tuple[_native.Engine, int]:
        place = _native.place_of(self._parameter)
        if place is None or place[0].gradient_generation(place[1]) != self._generation:
            raise _native.InputError(
                "this .grad has been used by step(), dropped or replaced; keep parameter.grad.clone() instead"
            )
        return place

    def _require_no_graph(self) -> None:
        if Hooks.of(self._place()[0]).backward_made_graph:
            raise _native.InputError(
                "an engine's .grad keeps no graph from backward(create_graph=True); differentiate the result "
                "of torch.autograd.grad(loss, parameters, create_graph=True) instead, or use .grad.detach()"
            )

    def _gather(self) -> Tensor:
        engine, index = self._place()
        with torch.inference_mode(False):
            return engine.full_gradient(index)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in _NEEDS_NO_VALUES:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **(kwargs or {}))
        if function == _TORCH_DATA.__set__ and isinstance(args[0], cls):
            return _set_grad(args[0]._parameter, args[1])
        if torch.is_grad_enabled() and function not in _DETACHES:
            tree_map_only(cls, cls._require_no_graph, (args, kwargs))
        return cls.__torch_dispatch__(function, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(
        cls, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls._gather, (args, kwargs or {}))
        return function(*args, **kwargs)


# By the parameter's id and the generation, so that `p.grad is p.grad`. Each keeps its parameter alive.
_in_use: "weakref.WeakValueDictionary[tuple[int, int], ShardedGradient]" = weakref.WeakValueDictionary()


def _place_of_gradient(parameter: nn.Parameter) -> tuple[_native.Engine, int] | None:
    """None if torch holds the gradient, as it does while backward calls a parameter's hooks."""
    place = _native.place_of(parameter)
    is_torchs = torch._C._current_graph_task_id() != -1 or is_inside_step()
    return place if place and place[0].is_trainable(place[1]) and not is_torchs else None


@never_compiled
def _get_grad(parameter: nn.Parameter) -> Tensor | None:
    if (place := _place_of_gradient(parameter)) is None:
        return _TORCH_GRAD.__get__(parameter)
    engine, index = place
    if (assigned := engine.assigned_gradient(index)) is not None:
        return assigned
    if not engine.has_gradient(index):
        return None
    key = id(parameter), engine.gradient_generation(index)
    if (gradient := _in_use.get(key)) is None:
        gradient = _in_use[key] = ShardedGradient(parameter, key[1])
    return gradient


@never_compiled
def _set_grad(parameter: nn.Parameter, values: Tensor | None = None) -> None:
    if isinstance(values, ShardedGradient):
        values = values._gather() if values._parameter is parameter else values.clone()
    if (place := _place_of_gradient(parameter)) is None:
        _TORCH_GRAD.__set__(parameter, values)
    else:
        place[0].assign_gradient(place[1], values)


def install() -> None:
    nn.Parameter.grad = nn.Parameter._grad = property(_get_grad, _set_grad, _set_grad, _TORCH_GRAD.__doc__)
