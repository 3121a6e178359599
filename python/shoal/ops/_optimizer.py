"""A torch optimizer on one of the C++ update rules."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from shoal import _native

Parameters = Iterable[torch.Tensor] | Iterable[dict[str, Any]]
Betas = tuple[float, float]


class NativeOptimizer(torch.optim.Optimizer):  # type: ignore[misc]
    """An engine reads `shoal_rule` and the groups, and steps its own shards. `step` is for use without one.

    The state is fp32 whatever the parameter's dtype.
    """

    def __init__(
        self, params: Parameters, rule: str, defaults: dict[str, Any], amsgrad: bool = False
    ) -> None:
        if amsgrad:
            raise NotImplementedError("Shoal does not have AMSGrad; leave amsgrad off")
        super().__init__(params, defaults)
        self.shoal_rule, self.set_grad_none = rule, True

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "shoal_rule": self.shoal_rule, "set_grad_none": self.set_grad_none}

    def zero_grad(self, set_to_none: bool | None = None) -> None:
        super().zero_grad(self.set_grad_none if set_to_none is None else set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            rule = _native.UpdateRule(self.shoal_rule, group)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(rule, parameter)
        return loss

    def _update(self, rule: _native.UpdateRule, parameter: torch.Tensor) -> None:
        state = self.state[parameter]
        names = rule.state_names()
        if not state:
            for name in names:
                state[name] = torch.zeros(parameter.shape, dtype=torch.float32, device=parameter.device)
        step = int(state.get("step", 0)) + 1
        rule.apply(step, parameter.detach(), parameter.grad.detach(), [state[name] for name in names])
        state["step"] = step
        torch.autograd.graph.increment_version(parameter)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        # torch has just rounded the state to each parameter's dtype.
        for group, saved in zip(self.param_groups, state_dict["param_groups"], strict=True):
            for parameter, index in zip(group["params"], saved["params"], strict=True):
                for name, value in state_dict["state"].get(index, {}).items():
                    if name != "step":
                        self.state[parameter][name] = value.to(
                            parameter.device, torch.float32, copy=True, memory_format=torch.contiguous_format
                        )
