"""Runs an elementwise torch optimizer that has no native rule on flat chunks of this rank's pieces."""

from collections import defaultdict
from typing import Any

import torch

State = dict[str, Any]
_PROBE_SIZE = 3


class ForeignGroup:
    """One parameter group of such an optimizer.

    The engine stores the state that has a value for each element. The rest, such as the step, must be the
    same for all chunks and ranks, so it is advanced on a stand-in once the real updates are done.
    """

    def __init__(self, optimizer: torch.optim.Optimizer, index: int) -> None:
        self._optimizer, self._index = optimizer, index
        self._start: State = {}  # What the constructor gave each parameter, as Adagrad's does.
        for parameter in optimizer.param_groups[index]["params"][:1]:
            given = optimizer.state.get(parameter, {})
            if given and not given.get("step"):
                self._start = {key: _one_of(value, parameter) for key, value in given.items()}
        probe = self._step_stand_in({})
        self.state_names = [key for key, value in probe.items() if _is_like(value, (_PROBE_SIZE,))]
        self.scalars: dict[str, State] = {}  # By parameter name, from its first update.

    def update(
        self, name: str, master: torch.Tensor, gradient: torch.Tensor, stored: list[torch.Tensor]
    ) -> None:
        places = dict(zip(self.state_names, stored, strict=True))
        state = _copy(self.scalars[name]) | places if name in self.scalars else self._first_state(master)
        self._step(master, gradient, state)
        for key, place in places.items():
            if state[key] is not place:
                place.copy_(state[key])

    def note_update(self, name: str) -> None:
        self.remember(name, self._step_stand_in(self.scalars.get(name, {})))

    def remember(self, name: str, state: State) -> None:
        self.scalars[name] = {key: value for key, value in state.items() if key not in self.state_names}

    def _first_state(self, master: torch.Tensor) -> State:
        return {
            key: value.to(master.device).repeat(master.numel()) if _is_like(value, (1,)) else value
            for key, value in _copy(self._start).items()
        }

    def _step_stand_in(self, scalars: State) -> State:
        stand_in = torch.ones(_PROBE_SIZE)
        state = (
            _copy(scalars) | {key: stand_in.clone() for key in self.state_names}
            if scalars
            else self._first_state(stand_in)
        )
        self._step(stand_in, stand_in.clone(), state)
        return state

    def _step(self, values: torch.Tensor, gradient: torch.Tensor, state: State) -> None:
        """The user's own object steps, so that whatever else it holds takes part."""
        optimizer = self._optimizer
        parameter = torch.nn.Parameter(values)
        parameter.grad = gradient
        groups, states = optimizer.param_groups, optimizer.state
        optimizer.param_groups = [groups[self._index] | {"params": [parameter]}]
        optimizer.state = defaultdict(dict, {parameter: state})
        try:
            type(optimizer).step(optimizer)
        finally:
            optimizer.param_groups, optimizer.state = groups, states


def _is_like(value: Any, shape: tuple[int, ...]) -> bool:
    return bool(torch.is_tensor(value) and value.shape == shape)


def _one_of(value: Any, parameter: torch.Tensor) -> Any:
    return value.flatten()[:1].float().cpu().clone() if _is_like(value, parameter.shape) else value


def _copy(state: State) -> State:
    return {key: value.clone() if torch.is_tensor(value) else value for key, value in state.items()}
