"""One parameter's entry in `optimizer.state`, whose tensors the engine stores in shards."""

import copy
import weakref
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from shoal import _native, _world
from shoal._engine.foreign import State
from shoal._engine.hooks import Hooks
from shoal._engine.rules import Rules
from shoal._native import InputError

_IN_ENGINE = object()  # A placeholder for a tensor that has not been copied out of the engine.


def shard_to_host(values: torch.Tensor | None) -> _native.ShardedTensor:
    """Collective. Keeps the values, sharded over the ranks' hosts, while no engine holds them."""
    return _native.ShardedTensor(values, values, True, "values that leave an engine", _world.world())


def await_all_ranks(call: str) -> None:
    _world.await_all_ranks(call, "or save with engine.save_checkpoint")


@dataclass(eq=False)
class Place:
    """Reads and writes one parameter's state in a native engine."""

    hooks: Hooks
    rules: Rules
    parameter: nn.Parameter
    number: int
    name: str
    keys: list[str]
    is_sharded: bool

    @property
    def steps(self) -> int:
        return _native.update_count(self.hooks.engine, self.number)

    def has_state(self) -> bool:
        return self.name in self.rules.scalars or bool(self.keys and self.steps)

    def read(self, key: str, whole: bool) -> torch.Tensor:
        gathers = whole and self.is_sharded
        values = self.hooks.engine.read(self.number, key, gathers)
        assert values is not None
        return values.view(self.parameter.shape) if whole and not gathers else values

    def write(self, key: str, values: torch.Tensor, whole: bool) -> None:
        self.hooks.engine.write(self.number, key, values, whole)

    def without_tensors(self) -> State:
        """The state as torch would have it, with a placeholder for each tensor that the engine stores."""
        if not self.has_state():
            return {}
        optimizer, state = self.rules.optimizer, {}
        if hasattr(optimizer, "shoal_rule"):
            state["step"] = self.steps
        elif not (self._is_elementwise or isinstance(optimizer, torch.optim.SGD)):
            state["step"] = torch.tensor(float(self.steps), device="cpu")
        return state | self.rules.scalars.get(self.name, {}) | dict.fromkeys(self.keys, _IN_ENGINE)

    def store(self, state: State, local_keys: set[str]) -> None:
        """Replaces the state. A tensor that it lacks starts from zero."""
        for key in self.keys:
            if (values := _gathered(state.get(key))) is None:
                if self.has_state():
                    self.write(key, self.read(key, False).zero_(), False)
            elif values is not _IN_ENGINE:
                self.write(key, values, key not in local_keys)
        has_tensors = any(state.get(key) is not None for key in self.keys)
        self.hooks.engine.set_update_count(self.number, int(state.get("step", has_tensors)))
        in_engine = self.keys if self._is_elementwise else [*self.keys, "step"]
        scalars = {key: _gathered(value) for key, value in state.items() if key not in in_engine}
        if has_tensors or scalars:
            self.rules.scalars[self.name] = scalars
        else:
            self.rules.scalars.pop(self.name, None)

    @property
    def _is_elementwise(self) -> bool:
        return self.rules.layout[self.parameter].is_elementwise


def _gathered(value: Any) -> Any:
    return value.read() if isinstance(value, _native.ShardedTensor) else value


class StoredState(MutableMapping[str, Any]):
    """The dictionary that a script sees. Tensors read from it are copies, until `write_back` stores them."""

    def __init__(self, state: State) -> None:
        self.place: Place | None = None
        self._state: State | None = state  # None while the engine has the latest of everything.
        self._local_keys: set[str] = set()  # The keys whose copies are this rank's shards.
        self._copies: dict[str, torch.Tensor] = {}
        # The copies that were written back, with their versions then. A later edit would be lost.
        self._expired: list[tuple[str, weakref.ref[torch.Tensor], int]] = []

    @classmethod
    def at(cls, place: Place) -> "StoredState":
        """An entry for state that the engine holds already."""
        entry = cls({})
        entry.place, entry._state = place, None
        return entry

    def write_back(self) -> None:
        assert self.place is not None
        expired, self._expired = self._expired, []
        for key, reference, version in expired:
            if (tensor := reference()) is None:
                continue
            if tensor._version != version:
                raise InputError(
                    f"the {key} of {self.place.name} was changed through a tensor that optimizer.state gave "
                    "before the last step or checkpoint. That was a copy; take it from optimizer.state anew"
                )
            self._expired.append((key, reference, version))
        if self._state is not None:
            self.place.store(self._state, self._local_keys)
            self._expired += [(key, weakref.ref(one), one._version) for key, one in self._copies.items()]
            self._state, self._local_keys, self._copies = None, set(), {}

    def leave_engine(self) -> None:
        """Collective. Copies the values out of the engine, for the script or for the next engine."""
        assert self.place is not None
        self.write_back()
        state = self._open()
        for key in [key for key in state if state[key] is _IN_ENGINE]:
            values = self.place.read(key, True)
            state[key] = shard_to_host(values) if self.place.is_sharded else values
        self.place = None

    def _open(self) -> State:
        if self._state is None:
            assert self.place is not None
            self._state = self.place.without_tensors()
        return self._state

    def value(self, key: str, whole: bool) -> Any:
        state, place = self._open(), self.place
        if place is not None and key in place.keys:
            if torch.is_tensor(state[key]) and whole == (key in self._local_keys):
                place.write(key, state[key], not whole)
                state[key] = _IN_ENGINE
            if state[key] is _IN_ENGINE:
                if whole and place.is_sharded:
                    await_all_ranks(f'optimizer.state[parameter]["{key}"]')
                with torch.inference_mode(False):  # An inference tensor has no version counter.
                    self._copies[key] = place.read(key, whole)
                self.set_value(key, self._copies[key], whole)
        state[key] = _gathered(state[key])
        return state[key]

    def set_value(self, key: str, value: Any, whole: bool) -> None:
        self._open()[key] = value
        (self._local_keys.discard if whole else self._local_keys.add)(key)

    def snapshot(self) -> State:
        """Collective if the state is sharded. A plain copy, whose edits do not reach the engine."""
        if self.place is None:
            return {key: _gathered(value) for key, value in self._open().items()}
        self.write_back()
        return {
            key: self.place.read(key, True) if value is _IN_ENGINE else copy.deepcopy(value)
            for key, value in self.place.without_tensors().items()
        }

    def __reduce__(self) -> tuple[Any, ...]:
        if self.place is not None and self.place.is_sharded:
            await_all_ranks("copying or pickling optimizer.state")
        return dict, (), None, None, iter(self.snapshot().items())

    def __getitem__(self, key: str) -> Any:
        return self.value(key, True)

    def __setitem__(self, key: str, value: Any) -> None:
        self.set_value(key, value, True)

    def __delitem__(self, key: str) -> None:
        del self._open()[key]

    def __contains__(self, key: object) -> bool:
        return key in self._open()

    def __iter__(self) -> Iterator[str]:
        return iter(self._open())

    def __len__(self) -> int:
        return len(self._open())

    def __repr__(self) -> str:
        return f"<optimizer state with {', '.join(self) or 'nothing'}>"

    def clear(self) -> None:
        self._state = {}

    def copy(self) -> State:
        return dict(self)
