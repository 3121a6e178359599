"""The module hooks that tell a native engine when each unit's weights and gradients are in use.

While gradients are on, the engine adds an autograd node, a marker, at the start and the end of each call of
a unit. The markers form a chain, whose last tensor is called the token. The model's outputs are tied to the
token, so backward runs each marker just as it enters or leaves that unit.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch._C import _functorch
from torch.autograd.graph import Node
from torch.utils._pytree import tree_leaves

from shoal import _native
from shoal._engine import parameters, pending, weights
from shoal._engine.compiler import never_compiled
from shoal._engine.units import ROOT
from shoal._native import InputError

_after_this_backward = torch.autograd.Variable._execution_engine.queue_callback


def _tie(value: Any, token: Tensor, tied: list[Tensor]) -> Any:
    """Makes a backward from any tensor within `value` reach the token. The results also go into `tied`."""
    if isinstance(value, Tensor):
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


def _nodes_of(output: Any) -> Iterator[Node]:
    """The nodes that made a module's outputs. Under torch.func, each level of wrapping may have one."""
    for tensor in filter(torch.is_tensor, tree_leaves(output)):
        yield tensor.grad_fn
        while _functorch.is_functorch_wrapped_tensor(tensor):
            yield (tensor := _functorch.get_unwrapped(tensor)).grad_fn


def _run(method: Callable[[list[int]], Any], units: list[int]) -> Any:
    """Enters or leaves units. torch.func's transforms refuse the markers, so there the engine adds none."""
    if not torch._C._are_functorch_transforms_active():
        return method(units)
    with torch.no_grad(), torch._C._DisableFuncTorch():
        return method(units)


class _Call(NamedTuple):
    """One forward call of a module, with the range of the sequence numbers of the nodes that it made."""

    units: list[int]
    first_node: int
    last_node: int
    has_markers: bool


class _ModuleHook:
    """Enters units around the calls of one module."""

    def __init__(self, hooks: "Hooks | None", units: list[int], is_boundary: bool = False) -> None:
        self._hooks = hooks
        self._units = units
        # Whether a call of the model first needs these units here, and not in an enclosing module.
        self._is_boundary = is_boundary
        self._first_node = 0

    def enter(self, module: nn.Module, inputs: Any) -> None:
        if self._hooks is None:
            return
        if self._is_boundary:
            self._hooks.forget_failed_backward()
            self._first_node = torch.autograd._get_sequence_nr()
        _run(self._hooks.engine.enter, self._units)

    def leave(self, module: nn.Module, inputs: Any, output: Any) -> Any:
        if self._hooks is None:
            return None
        token = _run(self._hooks.engine.leave, self._units)
        if token is not None:  # This was the outermost call.
            output = self._hooks.tie(module, output, token, ROOT in self._units)
        elif not self._is_boundary:
            return None
        if torch.is_grad_enabled() and self._hooks.engine.releases_weights:
            self._hooks.watch_outputs(output, self._units, self._first_node)
        return output

    def complete_state(self, module: nn.Module, state: dict[str, Any], *_: Any) -> None:
        if self._hooks is not None:
            pending.complete_state(self._hooks.engine, state)

    def __reduce__(self) -> tuple[Any, ...]:
        """In a copy or a pickle of the model, the hook does nothing."""
        return _ModuleHook, (None, [])


class Hooks:
    """All the hooks of one native engine. They keep it alive for as long as the model lives.

    Graphs refer to this object weakly, since it may hold their tokens.
    """

    _all: ClassVar["weakref.WeakSet[Hooks]"] = weakref.WeakSet()

    def __init__(self, engine: _native.Engine, model: nn.Module) -> None:
        self._engine: _native.Engine | None = engine
        self._model = weakref.ref(model)
        # The tokens that no output could be tied to. engine.backward starts from these as well as the loss.
        self.untied_tokens: list[Tensor] = []
        self.backward_made_graph = False  # Whether the last backward had create_graph=True.
        self.accumulation = 0  # It stays 0 if the engine has no optimizer.
        # A weak reference to what runs at the end of each backward through the model.
        self.after_backward: Callable[[], Callable[[], None] | None] = lambda: None
        self._gathered: list[_Call] = []  # By `_gather_for`, outermost first.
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
    def training() -> list["Hooks"]:
        return [hooks for hooks in Hooks._all if hooks.accumulation and not hooks.is_closed]

    @staticmethod
    def of(engine: _native.Engine) -> "Hooks":
        return next(hooks for hooks in Hooks._all if hooks._engine is engine)

    def attach(self, module: nn.Module, units: Iterable[int], is_boundary: bool = True) -> None:
        hook = _ModuleHook(self, sorted(units), is_boundary)
        self._handles.append(module.register_forward_pre_hook(hook.enter, prepend=True))
        self._handles.append(module.register_forward_hook(hook.leave, always_call=True))

    def watch_state_dict(self, model: nn.Module) -> None:
        # Torch sets an attribute on the hook, which a bound method cannot take.
        hook = functools.partial(_ModuleHook.complete_state, _ModuleHook(self, []))
        self._handles.append(model.register_state_dict_post_hook(hook))
        for module in model.modules() if self.engine.releases_weights else ():
            self._handles.append(module.register_load_state_dict_pre_hook(weights.load_released))

    def hide_from_compiler(self) -> None:
        for function in (_ModuleHook.enter, _ModuleHook.leave, _run, Hooks.tie, Hooks.watch_outputs):
            never_compiled(function, recursive=False)

    def close(self) -> None:
        """Collective. Detaches the engine from the model, which keeps its weights. Sharded ones stay so."""
        if self._engine is None:
            return
        pending.apply(self.engine)
        for handle in self._handles:
            handle.remove()
        if self.engine.releases_weights:
            for index, parameter in enumerate(self.engine.tensors):
                parameters.set_data(parameter, self.engine.unshard(index))
                if parameter not in parameters.tensor_parallel:  # There, the ranks have different values.
                    parameters.shard(parameter)
        _native.unregister_model(self.engine)
        self._engine = None

    # A backward that runs the markers

    def tie(self, module: nn.Module, output: Any, token: Tensor, is_root: bool) -> Any:
        # backward.py divides only what goes through a call of the whole model. A script that differentiates
        # the head on its own passes the resulting gradient to such a backward, which must divide it once.
        if module is self._model():
            token.grad_fn.metadata[Hooks] = weakref.ref(self)
        if is_root:
            token.register_hook(functools.partial(Hooks._begin_backward, weakref.ref(self)))
        tied: list[Tensor] = []
        output = _tie(output, token, tied)
        if not tied and self.engine.releases_weights:
            self.untied_tokens.append(token)
        return output

    @staticmethod
    def _begin_backward(reference: "weakref.ref[Hooks]", _: Any) -> None:
        if (hooks := reference()) is None:
            return
        hooks.backward_made_graph = torch.is_grad_enabled()
        if (callback := hooks.after_backward()) is not None:
            _after_this_backward(callback)

    # A backward that does not. torch.autograd.grad and backward(inputs=...) run only the nodes that lead to
    # their inputs, and a call under torch.func has no markers. At stage 3, hooks on the outputs of each call
    # then gather its units.

    def watch_outputs(self, output: Any, units: list[int], first_node: int) -> None:
        has_markers = not torch._C._are_functorch_transforms_active()
        call = _Call(units, first_node, torch.autograd._get_sequence_nr(), has_markers)
        for node in filter(None, _nodes_of(output)):
            node.register_prehook(functools.partial(Hooks._gather_for, weakref.ref(self), call))

    @staticmethod
    def _gather_for(reference: "weakref.ref[Hooks]", call: _Call, _: Any) -> None:
        if call.has_markers and torch.autograd._is_checkpoint_valid():  # This backward runs every node.
            return
        if (hooks := reference()) is None or hooks.is_closed or call in hooks._gathered:
            return
        hooks._release_after(call.last_node)  # Autograd runs the newest nodes first, so those have finished.
        if not hooks._gathered:
            _after_this_backward(functools.partial(hooks._release_after, -1))
        _run(hooks.engine.enter, call.units)
        hooks._gathered.append(call)

    def _release_after(self, node: int) -> None:
        while self._gathered and self._gathered[-1].first_node > node:
            # With create_graph=True, the engine has put markers around the second derivative's nodes.
            if (token := _run(self.engine.leave, self._gathered.pop().units)) is not None:
                self.untied_tokens.append(token)

    def forget_failed_backward(self) -> None:
        """A backward that raises runs no final callback, so its units are still entered."""
        if self._gathered and torch._C._current_graph_task_id() == -1:
            self._gathered.clear()
            self.engine.abandon()
