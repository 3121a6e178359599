"""Keeps `optimizer.state` and the engine in agreement.

`optimizer.state` stays torch's own dictionary, so a script may change or replace it in any way. Its values
are StoredStates. Anything else that a script puts there is moved into the engine before the next step.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterator, MutableMapping
from typing import Any

import torch
from torch import nn

from shoal._engine.foreign import State
from shoal._engine.hooks import Hooks
from shoal._engine.rules import Rules
from shoal._engine.stored_state import Place, StoredState, await_all_ranks

_all: "weakref.WeakKeyDictionary[Hooks, weakref.ref[OptimizerState]]" = weakref.WeakKeyDictionary()


def write_back(engine: Any) -> None:
    """Applies a script's edits of `optimizer.state`. Call it before using the native engine's state."""
    if (reference := _all.get(Hooks.of(engine))) and (state := reference()):
        state.write_back()


class OptimizerState:
    def __init__(self, rules: Rules, hooks: Hooks, is_sharded: bool) -> None:
        """Collective. Any state that the optimizer has already is moved into the engine."""
        self._optimizer, engine = rules.optimizer, hooks.engine
        self.is_sharded = is_sharded and not rules.needs_whole_tensors
        self._places = {
            tensor: Place(hooks, rules, tensor, number, name, _of_rule(keys), is_sharded)
            for number, (tensor, name, keys) in enumerate(
                zip(engine.tensors, engine.names, engine.state_names, strict=True)
            )
            if tensor in rules.layout and not rules.needs_whole_tensors
        }
        self._entries: dict[nn.Parameter, StoredState] = {}
        _all[hooks] = weakref.ref(self)
        rules.scalars.clear()
        self.write_back()

    def write_back(self) -> None:
        """Moves the script's edits into the engine. Collective if entries were removed or replaced."""
        state = self._optimizer.state
        for parameter, entry in list(self._entries.items()):
            if state.get(parameter) is entry:
                entry.write_back()
            else:  # The script may still hold it, and put it back later.
                self._entries.pop(parameter).leave_engine()
                self._places[parameter].store({}, set())
        for parameter, place in self._places.items():
            if parameter in self._entries or (given := state.get(parameter)) is None:
                continue
            is_free = isinstance(given, StoredState) and given.place is None
            entry = state[parameter] = self._entries[parameter] = (
                given if is_free else StoredState(dict(given))
            )
            entry.place = place
            entry.write_back()

    def show_new_entries(self) -> None:
        """Adds an entry for each parameter that has gained state through a step or a checkpoint."""
        for parameter, place in self._places.items():
            if parameter not in self._entries and place.has_state():
                self._optimizer.state[parameter] = self._entries[parameter] = StoredState.at(place)

    def forget_replaced(self) -> None:
        """Empties the entries that load_state_dict replaced, so that `write_back` need not gather them."""
        for parameter, entry in list(self._entries.items()):
            if self._optimizer.state.get(parameter) is not entry:
                entry.clear()

    def leave_engine(self) -> None:
        """Collective. Moves the state out of the engine, so that the next engine can take it."""
        self.write_back()
        for entry in self._entries.values():
            entry.leave_engine()
        self._entries.clear()

    def discard(self) -> None:
        for parameter in self._entries:
            self._optimizer.state.pop(parameter, None)
        self._entries.clear()

    def snapshot(self) -> dict[Any, Any]:
        """A plain copy of `optimizer.state`, with whole tensors. Collective if the state is sharded."""
        self.write_back()
        if self.is_sharded and self._entries:
            await_all_ranks("state_dict() of the optimizer that was passed to initialize")
        entries = self._optimizer.state.items()
        return defaultdict(
            dict, {key: one.snapshot() if isinstance(one, StoredState) else one for key, one in entries}
        )


def _of_rule(state_names: list[str]) -> list[str]:
    return [name for name in state_names if not name.startswith("zenflow")]


class _LocalShards(MutableMapping[str, Any]):
    """A view of one parameter's state, whose tensors are this rank's flat shards."""

    def __init__(self, entry: StoredState) -> None:
        self._entry = entry

    def __getitem__(self, key: str) -> Any:
        return self._entry.value(key, False)

    def __setitem__(self, key: str, value: Any) -> None:
        self._entry.set_value(key, value, False)

    def __delitem__(self, key: str) -> None:
        del self._entry[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entry)

    def __len__(self) -> int:
        return len(self._entry)


class ShardedStateView(MutableMapping[Any, Any]):
    """The `state` of the optimizer that initialize returns. Looping over it gives this rank's shards.

    That is so in DeepSpeed too, and it needs no collective. Lightning relies on this: it loops over the state
    to move it to the host, and after an error it does that on one rank alone.
    """

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer = optimizer

    def items(self) -> Any:
        entries = self._optimizer.state.items()
        return [(key, _LocalShards(one) if isinstance(one, StoredState) else one) for key, one in entries]

    def values(self) -> Any:
        return [entry for _, entry in self.items()]

    def __getitem__(self, parameter: Any) -> State:
        return self._optimizer.state[parameter]  # type: ignore[no-any-return]

    def get(self, parameter: Any, default: Any = None) -> Any:
        return self._optimizer.state.get(parameter, default)

    def __setitem__(self, parameter: Any, entry: State) -> None:
        self._optimizer.state[parameter] = entry

    def __delitem__(self, parameter: Any) -> None:
        self._optimizer.state.pop(parameter, None)

    def __contains__(self, parameter: Any) -> bool:
        return parameter in self._optimizer.state

    def __iter__(self) -> Iterator[Any]:
        yield from self._optimizer.state

    def __len__(self) -> int:
        return len(self._optimizer.state)

    def __reduce__(self) -> tuple[Any, ...]:
        return defaultdict, (dict,), None, None, iter(self._optimizer.state.items())
