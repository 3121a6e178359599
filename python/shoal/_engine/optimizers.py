"""The optimizer that initialize returns, which also takes over the methods of the script's own."""

import functools
import weakref
from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import optim

from shoal import _native
from shoal._engine import untrained
from shoal._engine.foreign import Group, replacing
from shoal._engine.hooks import Hooks
from shoal._engine.offload_states import OffloadStates
from shoal._engine.optimizer_state import OptimizerState, ShardedStateView
from shoal._engine.regroup import regroup
from shoal._engine.rules import Rules
from shoal._engine.state_dicts import StateDicts
from shoal._engine.whole import WholeSteps
from shoal._lacking import no_attribute
from shoal._native import InputError

if TYPE_CHECKING:
    from shoal._engine.engine import DeepSpeedEngine

Closure = Callable[[], Any] | None


def detach_from_engine(optimizer: optim.Optimizer) -> optim.Optimizer:
    """Collective. If an earlier engine has taken the optimizer over, makes it plain again, with its state."""
    if (owner := vars(optimizer).get("shoal_engine")) is not None:
        owner.release(keep_state=not owner._hooks.is_closed)
    return optimizer


def _forwarded(name: str) -> Any:
    return property(
        lambda self: getattr(self.optimizer, name), lambda self, new: setattr(self.optimizer, name, new)
    )


class EngineOptimizer(StateDicts, optim.Optimizer, OffloadStates):  # type: ignore[misc]
    """Wraps `optimizer`, the script's or the config's, and shares its groups, state and hooks."""

    param_groups, defaults = _forwarded("param_groups"), _forwarded("defaults")

    def __init__(self, rules: Rules, engine: "DeepSpeedEngine", shard: Callable[[], Hooks]) -> None:
        self.optimizer = rules.optimizer
        self.overflow = False
        self._rules, self._engine, self._shard = rules, engine, shard
        self._whole: WholeSteps | None = None
        self._is_stepping = False
        # TRL removes these hooks to generate with gathered weights. Shoal's do nothing then, and can stay.
        self.parameter_offload = SimpleNamespace(
            module=SimpleNamespace(named_parameters=lambda recurse: (), ds_external_parameters=tuple),
            forward_hooks=[],
            backward_hooks=[],
            _register_deepspeed_module=lambda module: None,
        )
        self._bind()
        self._take_over()

    def __getattr__(self, name: str) -> Any:
        if not hasattr(own := vars(self).get("optimizer"), name):
            raise no_attribute(
                "the engine's optimizer", name, "use the safe_get and safe_set helpers of utils"
            )
        return getattr(own, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """Copying or pickling it gives a copy of the wrapped optimizer, with no engine."""
        return next, (iter([self.optimizer]),)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Scripts call it to reset the state. Torch's version would also wrap this class's step in hooks."""
        self.optimizer.__setstate__(state)

    @property
    def loss_scale(self) -> float:
        return self._hooks.engine.loss_scale

    cur_scale = loss_scale

    # Attaching to the native engine and to the script's optimizer

    def _bind(self) -> None:
        self._hooks = self._engine._hooks
        self._hooks.after_backward = weakref.WeakMethod(self.average_untrained_gradients)
        engine, settings = self._hooks.engine, self._engine._config.settings
        is_sharded = self._engine.world_size > 1 and (settings.zero_stage > 0 or settings.tensor_parallel > 1)
        self._state = OptimizerState(self._rules, self._hooks, is_sharded)
        self._untrained = [parameter for parameter in engine.tensors if parameter not in self._rules.layout]
        self._have_old_gradients: list[torch.Tensor] = []
        if self._rules.needs_whole_tensors:
            self._whole = WholeSteps(self._rules, engine, settings.max_grad_norm)
            if is_sharded:
                _native.log(
                    f"note: {type(self.optimizer).__name__} steps on whole tensors, so every rank keeps all "
                    "of its state. If it treats each element on its own, set its `shoal_elementwise = True`"
                )

    def _take_over(self) -> None:
        hooked = optim.Optimizer.profile_hook_step(lambda _, closure=None: self._step(closure))

        @functools.wraps(functools.partial(type(self.optimizer).step, self.optimizer))
        def step(*arguments: Any, **options: Any) -> Any:
            with replacing(self, _is_stepping=True):
                return hooked(self.optimizer, *arguments, **options)

        vars(step)["_wrapped_by_lr_sched"] = True  # Otherwise torch's schedulers warn, or wrap it again.
        taken = {
            "shoal_engine": self,
            "step": step,
            "state_dict": self._whole_state_dict,
            "load_state_dict": self.load_state_dict,
            "_step_supports_amp_scaling": False,  # So a GradScaler unscales the gradients itself.
        }
        self._replaced = {name: vars(self.optimizer).get(name) for name in taken}
        vars(self.optimizer).update(taken)
        self._guard = self.optimizer.register_step_pre_hook(self._refuse_other_steps)

    def _refuse_other_steps(self, *_: Any) -> None:
        if not self._is_stepping:
            raise InputError(
                f"{type(self.optimizer).__name__}.step would update the weights behind the engine's back, "
                "since it was taken from the class or before initialize; call optimizer.step() instead"
            )

    def release(self, keep_state: bool) -> None:
        """Gives the script's optimizer its own methods back. Collective, if it is to keep its state."""
        if vars(self.optimizer).get("shoal_engine") is not self:
            return
        self._unbind(keep_state)
        self._guard.remove()
        for name, value in self._replaced.items():
            vars(self.optimizer).pop(name)
            if value is not None:
                setattr(self.optimizer, name, value)

    def _unbind(self, keep_state: bool) -> None:
        self._state.leave_engine() if keep_state else self._state.discard()
        if self._whole is not None:
            self._whole.close()
            self._whole = None

    def follow_groups(self) -> None:
        """Collective. Follows changes to the groups and state. No graph may be awaiting its backward."""
        if not self._rules.fit_engine():
            if self._engine.autotp_size() > 1:
                raise InputError(
                    "the optimizer's parameters or kinds of state have changed, as by add_param_group or "
                    "unfreezing, which tensor parallelism cannot follow; settle them before initialize"
                )
            self._unbind(keep_state=True)
            regroup(self._engine, self._rules, self._shard)
            self._bind()
        self._state.write_back()

    # Training

    def before_backward(self) -> None:
        """Drops the stale gradients of parameters that have joined a group since the last step."""
        if self._have_old_gradients:
            members = {parameter for group in self.param_groups for parameter in group["params"]}
            for parameter in members.intersection(self._have_old_gradients):
                parameter.grad = None
            self._have_old_gradients = []

    def average_untrained_gradients(self) -> None:
        """Collective. Covers parameters in no group, and those added to the model since initialize."""
        if self._engine._syncs and self._engine.world_size > 1:
            gained = [one for one in self._engine.module.parameters() if _native.place_of(one) is None]
            untrained.average_gradients([*self._untrained, *gained])

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.optimizer.zero_grad(set_to_none)

    def step(self, closure: Closure = None) -> Any:
        """Updates the weights now. The scheduler and the counting of steps are engine.step()'s."""
        return self.optimizer.step(closure) if closure else self.optimizer.step()

    def _step(self, closure: Closure) -> Any:
        self.optimizer._opt_called = True  # Otherwise torch's schedulers warn that they stepped first.
        loss = None
        if closure is not None and not (self._whole and self._whole.takes_closure()):
            with torch.enable_grad():
                loss, closure = closure(), None
        self.follow_groups()
        if closure is None and not self._engine._begin_update(self._rules.layout):
            return loss
        with self._engine._reports.timing("step"):
            if self._whole is not None:
                result = self._whole.step(closure)
                loss = result if loss is None else loss
            self._update()
        self.overflow = not self._engine.was_step_applied()
        self._engine._note_update()
        return loss

    def _update(self) -> None:
        engine, rules = self._hooks.engine, self._rules
        elementwise = {
            parameter: group
            for group in self.param_groups
            for parameter in group["params"]
            if parameter in rules.layout and rules.layout[parameter].is_elementwise
        }
        before = engine.update_counts
        with untrained.hiding_gradients(self._untrained) as self._have_old_gradients:
            engine.update(rules.now())
        if elementwise:
            for name, tensor, old, new in zip(
                engine.names, engine.tensors, before, engine.update_counts, strict=True
            ):
                if new > old and tensor in elementwise:
                    rules.elementwise.note_update(name, elementwise[tensor])
        self._state.show_new_entries()

    def add_param_group(self, param_group: Group) -> None:
        self.optimizer.add_param_group(param_group)

    # State

    @property
    def state(self) -> Any:
        if self._hooks.is_closed:  # Lightning still loops over it once the model has a newer engine.
            return {}
        return ShardedStateView(self.optimizer) if self._state.is_sharded else self.optimizer.state

    @state.setter
    def state(self, state: Any) -> None:
        if not isinstance(state, ShardedStateView):
            self.optimizer.state = state

    def write_back_state(self) -> None:
        self._state.write_back()
