"""Runs the step of a torch optimizer that has no C++ update rule, on flat chunks of this rank's shards."""

import contextlib
import functools
import threading
import weakref
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from typing import Any

import torch

from shoal import _native

State = dict[str, Any]
Group = dict[str, Any]
_PROBE_SIZE = 3
_thread = threading.local()


@contextlib.contextmanager
def replacing(owner: Any, **attributes: Any) -> Iterator[None]:
    """Gives an object other attributes inside the context."""
    before = {name: getattr(owner, name, None) for name in attributes}
    vars(owner).update(attributes)
    try:
        yield
    finally:
        vars(owner).update(before)


def is_inside_step() -> bool:
    """Whether an engine is running a torch optimizer's step. `.grad` and `.data` are then torch's own."""
    return bool(getattr(_thread, "is_inside_step", False))


def outside_step() -> Any:
    return replacing(_thread, is_inside_step=False)


def own_step(optimizer: torch.optim.Optimizer, *arguments: Any, step: Any = None) -> Any:
    """Runs `step`, or that of the optimizer's class. Its hooks are skipped: they run once an update."""
    if step is None:
        method = type(optimizer).step
        step = functools.partial(method.__wrapped__ if hasattr(method, "hooked") else method, optimizer)
    no_hooks: Any = {f"_optimizer_step_{when}_hooks": OrderedDict() for when in ("pre", "post")}
    with replacing(optimizer, **no_hooks), replacing(_thread, is_inside_step=True):
        return step(*arguments)


class Elementwise:
    """Adapts an optimizer that treats each element on its own, such as RMSprop, to the native engine.

    The engine stores and shards the state that has a value for each element. The rest, such as the step
    count, must be the same for all chunks and ranks, so it is advanced by stepping a tiny dummy parameter
    after the real updates. `scalars` holds that state by parameter name, from the first update on.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, scalars: dict[str, State]) -> None:
        # The native engine holds this object, and Python cannot collect a cycle that goes through C++.
        self._optimizer, self._scalars = weakref.ref(optimizer), scalars
        self._state_names: dict[tuple[str, ...], list[str]] = {}  # By the group's nonzero settings.
        self._start: State = {}  # The initial state, if the constructor makes one, as Adagrad's does.
        for parameter in optimizer.param_groups[0]["params"][:1]:
            given = optimizer.state.get(parameter, {})
            if given and not given.get("step") and not isinstance(optimizer, torch.optim.SGD):
                self._start = {key: _one_of(value, parameter) for key, value in given.items()}

    def state_names(self, group: Group) -> list[str]:
        switches = tuple(key for key, value in group.items() if isinstance(value, int | float) and value)
        if switches not in self._state_names:
            probe = self._step_stand_in(group, None)
            self._state_names[switches] = [key for key in probe if _is_like(probe[key], (_PROBE_SIZE,))]
        return self._state_names[switches]

    def rule(self, group: Group) -> _native.Rule:
        return _native.Rule.foreign(self.state_names(group), functools.partial(self._update, group))

    def note_update(self, name: str, group: Group) -> None:
        state, stored = self._step_stand_in(group, self._scalars.get(name)), self.state_names(group)
        self._scalars[name] = {key: value for key, value in state.items() if key not in stored}

    def _update(
        self,
        group: Group,
        name: str,
        master: torch.Tensor,
        gradient: torch.Tensor,
        stored: list[torch.Tensor],
    ) -> None:
        places = dict(zip(self.state_names(group), stored, strict=True))
        state = _copy(self._scalars[name]) | places if name in self._scalars else self._first_state(master)
        self._step(group, master, gradient, state)
        for key, place in places.items():
            if state[key] is not place:
                place.copy_(state[key])

    def _first_state(self, master: torch.Tensor) -> State:
        return {
            key: value.to(master.device).repeat(master.numel()) if _is_like(value, (1,)) else value
            for key, value in _copy(self._start).items()
        }

    def _step_stand_in(self, group: Group, scalars: State | None) -> State:
        stand_in = torch.ones(_PROBE_SIZE)
        if scalars is None:
            state = self._first_state(stand_in)
        else:
            state = _copy(scalars) | {key: stand_in.clone() for key in self.state_names(group)}
        self._step(group, stand_in, stand_in.clone(), state)
        return state

    def _step(self, group: Group, values: torch.Tensor, gradient: torch.Tensor, state: State) -> None:
        """Steps the script's own optimizer object, so that a subclass can use its other attributes."""
        parameter = torch.nn.Parameter(values)
        parameter.grad = gradient
        groups, states = [group | {"params": [parameter]}], defaultdict(dict, {parameter: state})
        optimizer = self._optimizer()
        with replacing(optimizer, param_groups=groups, state=states):
            own_step(optimizer)


def _is_like(value: Any, shape: tuple[int, ...]) -> bool:
    return bool(torch.is_tensor(value) and value.shape == shape)


def _one_of(value: Any, parameter: torch.Tensor) -> Any:
    return value.flatten()[:1].float().cpu().clone() if _is_like(value, parameter.shape) else value


def _copy(state: State) -> State:
    return {key: value.clone() if torch.is_tensor(value) else value for key, value in state.items()}
