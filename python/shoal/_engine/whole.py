"""Steps an optimizer that needs whole tensors, such as Muon or LBFGS, identically on every rank.

During its step, the parameters themselves point at whole fp32 masters and have plain gradients. So the
optimizer keeps its own state, and any references to the parameters that it holds stay valid.
"""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn, optim

from shoal import _native
from shoal._engine import untrained
from shoal._engine.foreign import outside_step, own_step, replacing
from shoal._engine.parameters import set_data
from shoal._engine.rules import Rules, stepping_class
from shoal._native import InputError

# These update each parameter on its own, so only one need be whole at a time.
_ONE_BY_ONE = [getattr(optim, name, None) for name in ("Muon", "Adafactor", "SparseAdam")]


@contextlib.contextmanager
def pointing_at(values: dict[nn.Parameter, Tensor]) -> Iterator[None]:
    """Gives parameters other data for a while. Call no engine meanwhile, or it would take that as an edit."""
    originals = {parameter: parameter.data for parameter in values}
    try:
        for parameter, tensor in values.items():
            set_data(parameter, tensor)
        yield
    finally:
        for parameter, original in originals.items():
            set_data(parameter, original)


class _Overflow(Exception):
    """A closure has given a gradient that is not finite."""


class _Lookups:
    """Records the embedding rows that were looked up. SparseAdam updates them even if their gradient is 0."""

    def __init__(self, table: nn.Parameter) -> None:
        self._table, self._generation = weakref.ref(table), -1
        self.hook = table.register_hook(self._on_gradient)

    def _on_gradient(self, gradient: Tensor) -> None:
        self.note(gradient)

    def note(self, gradient: Tensor) -> Tensor:
        """Adds this gradient's rows, and returns the mask of all rows since the gradient was last reset."""
        rows = untrained.rows_in(gradient)
        if place := _native.place_of(self._table()):
            generation = place[0].gradient_generation(place[1])
            if generation == self._generation:
                rows |= self._rows
            self._rows: Tensor = rows
            self._generation = generation
        return rows


class WholeSteps:
    def __init__(self, rules: Rules, engine: _native.Engine, max_norm: float) -> None:
        self._optimizer, self._wrapped_step = rules.optimizer, rules.wrapped_step
        self._engine, self._max_norm = engine, max_norm
        self._numbers = {p: number for number, p in enumerate(engine.tensors) if p in rules.layout}
        self._swap = contextlib.ExitStack()
        self._masters: dict[nn.Parameter, Tensor] = {}
        for parameter in self._numbers:  # State from before initialize has the model's old dtype and device.
            for key, value in (state := rules.optimizer.state.get(parameter, {})).items():
                if key != "step" and torch.is_tensor(value) and value.is_floating_point() and value.dim() > 0:
                    state[key] = value.to(
                        parameter.device, torch.float32 if value.dtype == parameter.dtype else None
                    )
        is_sparse = isinstance(rules.optimizer, optim.SparseAdam)
        self._lookups = {p: _Lookups(p) for p in self._numbers if is_sparse and p.requires_grad}

    def close(self) -> None:
        for lookups in self._lookups.values():
            lookups.hook.remove()

    def takes_closure(self) -> bool:
        """Whether the optimizer may call a closure at other weights, as in a line search."""
        return self._wrapped_step is not None or stepping_class(self._optimizer) not in _ONE_BY_ONE

    def step(self, closure: Callable[[], Any] | None) -> Any:
        """Collective. The gradients are left for the engine's update, which measures and discards them."""
        if closure is not None:
            return self._step_with(closure)
        used, clipping = self._gradient_stats()
        if clipping is None or not used:
            return None
        if self.takes_closure():
            self._require_optional_closure()
            return self._step(self._numbers, used, clipping)
        for group in self._optimizer.param_groups:
            for parameter in filter(used.__contains__, group["params"]):
                with replacing(self._optimizer, param_groups=[group | {"params": [parameter]}]):
                    self._step([parameter], used, clipping)
        return None

    def _require_optional_closure(self) -> None:
        closure = inspect.signature(type(self._optimizer).step).parameters.get("closure")
        if closure is not None and closure.default is closure.empty:
            raise InputError(
                f"{type(self._optimizer).__name__} needs a closure, which engine.step() does not take. Call "
                "optimizer.step(closure), with a closure that calls zero_grad() and engine.backward(loss)"
            )

    def _gradient_stats(self) -> tuple[set[nn.Parameter], float | None]:
        """The parameters that have gradients, and the factor that clips those; None if any is not finite."""
        names, clipping = _native.gradient_stats(self._engine, self._max_norm)
        tensors = dict(zip(self._engine.names, self._engine.tensors, strict=True))
        return {tensors[name] for name in names}, clipping

    def _step(
        self, among: Iterable[nn.Parameter], used: set[nn.Parameter], clipping: float, *closure: Any
    ) -> Any:
        with self._swap:
            self._swap_in(among, used, clipping)
            result = own_step(self._optimizer, *closure, step=self._wrapped_step)
        self._keep_masters()
        return result

    def _step_with(self, closure: Callable[[], Any]) -> Any:
        losses = []

        def evaluate() -> Any:
            self._swap.close()
            self._keep_masters()
            with outside_step(), torch.enable_grad():
                # The ranks must take the same decisions, as in a line search.
                losses.append(untrained.mean_over_ranks(closure()))
            used, clipping = self._gradient_stats()
            if clipping is None:
                raise _Overflow
            self._swap_in(self._numbers, used, clipping)
            return losses[-1]

        before = self._read_masters(self._numbers)
        used, clipping = self._gradient_stats()
        try:
            return self._step(self._numbers, set() if clipping is None else used, clipping or 1, evaluate)
        except _Overflow:
            self._masters = before
            self._keep_masters()
            return losses[0]

    def _read_masters(self, among: Iterable[nn.Parameter]) -> dict[nn.Parameter, Any]:
        return {parameter: self._engine.read(self._numbers[parameter], "master", True) for parameter in among}

    def _swap_in(self, among: Iterable[nn.Parameter], used: set[nn.Parameter], clipping: float) -> None:
        self._masters = self._read_masters(among)
        gradients = {p: self._read_gradient(p, clipping) for p in self._masters if p in used}
        self._swap.enter_context(pointing_at(self._masters))
        self._swap.callback(self._note_results)
        for parameter, gradient in gradients.items():
            Tensor.grad.__set__(parameter, gradient)

    def _note_results(self) -> None:
        for parameter in self._masters:
            self._masters[parameter] = parameter.data  # The optimizer may have assigned it.
            Tensor.grad.__set__(parameter, None)

    def _keep_masters(self) -> None:
        while self._masters:
            parameter, master = self._masters.popitem()
            self._engine.write(self._numbers[parameter], "master", master, True)

    def _read_gradient(self, parameter: nn.Parameter, clipping: float) -> Tensor:
        gradient = self._engine.read(self._numbers[parameter], "gradient", True)
        assert gradient is not None
        gradient.mul_(clipping)
        if parameter not in self._lookups:
            return gradient
        return untrained.as_sparse(gradient, self._lookups[parameter].note(gradient))
