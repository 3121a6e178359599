"""Decides which of a model's parameters are gathered together, and tells the engine when they are in use."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import torch
from torch import nn

from shoal import _native
from shoal._engine import parameters, pending, weights
from shoal._native import InputError

ROOT = 0


def _is_of(module: nn.Module, classes: Iterable[type | str]) -> bool:
    own = type(module)
    names = (own.__name__, f"{own.__module__}.{own.__qualname__}")
    return any(kind in names if isinstance(kind, str) else isinstance(module, kind) for kind in classes)


def _set_leaves(
    model: nn.Module, classes: Iterable[type | str], leaf: bool, required: bool
) -> list[nn.Module]:
    classes = list(classes)
    found = [module for module in model.modules() if _is_of(module, classes)]
    if required and not found:
        raise InputError(f"{type(model).__name__} has no module of the classes {classes}")
    for module in found:
        module._z3_leaf = leaf
    return found


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Iterable[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Has each module of these classes gathered whole, so that ranks may branch differently inside it."""
    return _set_leaves(model, leaf_module_classes, True, raise_if_not_found)


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Iterable[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    return _set_leaves(model, leaf_module_classes, False, raise_if_not_found)


def z3_leaf_module(model: nn.Module) -> bool:
    return bool(vars(model).get("_z3_leaf"))


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if z3_leaf_module(module)]


def mark_leaves(model: nn.Module, keys: dict[str, Any]) -> None:
    """Applies a config's zero_optimization.leaf_module."""
    suffixes = tuple(keys.get("name_suffixes") or ())
    for name, module in model.named_modules():
        if (
            name in (keys.get("names") or ())
            or name.endswith(suffixes)
            or _is_of(module, keys.get("classes") or ())
        ):
            module._z3_leaf = True


def _size(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _blocks(parent: nn.Module, prefix: str, largest: int) -> Iterator[tuple[str, nn.Module]]:
    """The members of the outermost lists of modules, and leaves. One that is too large is looked into."""
    for name, child in parent.named_children():
        only_holds = isinstance(child, nn.ModuleList | nn.ModuleDict)
        if z3_leaf_module(child):
            if not only_holds:
                yield prefix + name, child
        elif isinstance(parent, nn.ModuleList | nn.Sequential) and not only_holds and _size(child) <= largest:
            yield prefix + name, child
        elif "expert" not in name:  # Which experts run depends on the data.
            yield from _blocks(child, f"{prefix}{name}.", largest)


class Units:
    """A unit for each block of a model, and the root for the rest and for what blocks share.

    A module whose parameters are all persistent enters no unit, so one rank can call it alone.
    """

    def __init__(self, model: nn.Module, persistent: set[nn.Parameter]) -> None:
        self._persistent = persistent
        found = () if z3_leaf_module(model) else _blocks(model, "", _size(model) // 2)
        blocks = {block: name for name, block in found if self._to_gather(block.parameters())}
        self._outside: dict[nn.Module, None] = {}
        holders: dict[nn.Parameter, nn.Module | None] = {}

        def visit(module: nn.Module, block: nn.Module | None) -> None:
            if block is None and module in blocks:
                block = module
            if block is None:
                self._outside[module] = None
            for parameter in module.parameters(recurse=False):
                holders[parameter] = block if holders.get(parameter, block) is block else None
            for child in module.children():
                visit(child, block)

        visit(model, None)
        used = [block for block in dict.fromkeys(holders.values()) if block is not None]
        self.names = [f"{type(model).__name__} (outside its blocks)", *(blocks[block] for block in used)]
        self._model = model
        self._blocks = {block: unit for unit, block in enumerate(used, ROOT + 1)}
        self._of = {parameter: self._blocks.get(block, ROOT) for parameter, block in holders.items()}

    def _to_gather(self, among: Iterable[nn.Parameter]) -> list[nn.Parameter]:
        return [parameter for parameter in among if parameter not in self._persistent]

    def of(self, parameter: nn.Parameter) -> int:
        return self._of.get(parameter, ROOT)

    def users(self, releases_weights: bool) -> Iterator[tuple[nn.Module, set[int]]]:
        """Each module that needs hooks, with the units to enter when it is called."""
        for module in self._model.modules():
            units = {self._blocks[module]} if module in self._blocks else set()
            if module is self._model:
                units.add(ROOT)
            if releases_weights:  # Any module may be called on its own.
                if module in self._outside and self._to_gather(module.parameters()):
                    units.add(ROOT)
                units.update(map(self.of, self._to_gather(module.parameters(recurse=False))))
                units.update(
                    self._of[p] for p in vars(module).get("_external_parameters", ()) if p in self._of
                )
            if units:
                yield module, units


def _tie(value: Any, token: torch.Tensor, tied: list[torch.Tensor]) -> Any:
    """Makes backward from any tensor within `value` reach the token."""
    if isinstance(value, torch.Tensor):
        if value.grad_fn is not None:
            value = _native.tie(value, token)
            tied.append(value)
    elif isinstance(value, tuple):
        items = [_tie(item, token, tied) for item in value]
        value = type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    elif isinstance(value, list | dict):
        for key in range(len(value)) if isinstance(value, list) else list(value):
            value[key] = _tie(value[key], token, tied)
    elif dataclasses.is_dataclass(value):
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, _tie(getattr(value, field.name), token, tied))
    return value


def _grad_mode() -> Any:
    """The transforms of torch.func refuse the nodes by which the engine follows a backward."""
    return torch.set_grad_enabled(torch.is_grad_enabled() and not torch._C._are_functorch_transforms_active())


def _begin_backward(reference: "weakref.ref[Hooks]", _: Any) -> None:
    if (hooks := reference()) is None:
        return
    hooks.backward_made_graph = torch.is_grad_enabled()
    if (callback := hooks.after_backward()) is not None:
        torch.autograd.Variable._execution_engine.queue_callback(callback)


class _Hook:
    """Enters units around the calls of one module."""

    def __init__(self, hooks: "Hooks | None", units: list[int]) -> None:
        self._hooks = hooks
        self._units = units

    def enter(self, module: nn.Module, inputs: Any) -> None:
        if self._hooks is not None:
            with _grad_mode():
                self._hooks.engine.enter(self._units)

    def leave(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        if self._hooks is None:
            return None
        with _grad_mode():
            token = self._hooks.engine.leave(self._units)
        if token is None:
            return None
        if ROOT in self._units:  # Weakly, since the hooks may keep the token.
            token.register_hook(functools.partial(_begin_backward, weakref.ref(self._hooks)))
        tied: list[torch.Tensor] = []
        output = _tie(output, token, tied)
        if not tied and self._hooks.engine.releases_weights:
            self._hooks.loose_ends.append(token)
        return output

    def complete_state(self, module: nn.Module, state: dict[str, Any], *_: Any) -> None:
        if self._hooks is not None:
            pending.complete_state(self._hooks.engine, state)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model has nothing to do with the engine."""
        return _Hook, (None, [])


class Hooks:
    """All the hooks of one engine. They keep it alive for as long as the model lives."""

    _all: ClassVar["weakref.WeakSet[Hooks]"] = weakref.WeakSet()

    def __init__(self, engine: _native.Engine) -> None:
        self._engine: _native.Engine | None = engine
        self.loose_ends: list[torch.Tensor] = []  # The tokens of passes that returned nothing to tie them to.
        self.backward_made_graph = False  # Whether the last one had create_graph=True.
        # A weak reference to what runs at the end of each backward through the model.
        self.after_backward: Callable[[], Callable[[], None] | None] = lambda: None
        self._handles: list[Any] = []
        Hooks._all.add(self)

    @property
    def engine(self) -> _native.Engine:
        if self._engine is None:
            raise InputError("this engine was destroyed, or its model was passed to initialize again")
        return self._engine

    @property
    def is_closed(self) -> bool:
        return self._engine is None

    @staticmethod
    def of(engine: _native.Engine) -> "Hooks":
        return next(hooks for hooks in Hooks._all if hooks._engine is engine)

    def attach(self, module: nn.Module, units: Iterable[int]) -> None:
        hook = _Hook(self, sorted(units))
        self._handles.append(module.register_forward_pre_hook(hook.enter, prepend=True))
        self._handles.append(module.register_forward_hook(hook.leave, always_call=True))

    def watch_state_dict(self, model: nn.Module) -> None:
        # torch sets an attribute on the hook, which a bound method cannot take.
        hook = functools.partial(_Hook.complete_state, _Hook(self, []))
        self._handles.append(model.register_state_dict_post_hook(hook))
        for module in model.modules() if self.engine.releases_weights else ():
            self._handles.append(module.register_load_state_dict_pre_hook(weights.load_released))

    def hide_from_compiler(self) -> None:
        for method in (_Hook.enter, _Hook.leave, _grad_mode):
            torch._dynamo.eval_frame.skip_code(method.__code__)

    def close(self) -> None:
        """Collective. Gives the model up, with its weights. Those that were sharded stay so."""
        if self._engine is None:
            return
        for handle in self._handles:
            handle.remove()
        pending.apply_or_warn(self.engine)
        if self.engine.releases_weights:
            for index, parameter in enumerate(self.engine.tensors):
                parameters.point(parameter, self.engine.unshard(index))
                if parameter not in parameters.cut:  # Slices would mix the ranks' different shares.
                    parameters.stow(parameter)
        _native.unregister_model(self.engine)
        self._engine = None
