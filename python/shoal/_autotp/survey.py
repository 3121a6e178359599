"""Describes a torch model to the tensor-parallel planner. Unknown layers are left out, and stay whole."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from torch import nn

Described = tuple[str, list[int], str, bool]  # Name, whole shape, role, and whether it is transposed.


@dataclasses.dataclass
class Layer:
    name: str
    module: nn.Module  # What the model calls: with PEFT, the wrapper.
    base: nn.Module  # What holds the weight and the bias.
    weight: nn.Parameter  # For stacked experts, that of the last projection.


def own_plan(model: nn.Module) -> dict[str, str]:
    """transformers' plan, which has the base model's keys under their prefix."""
    return dict(getattr(model, "_tp_plan", None) or {})


def _is_transposed(module: nn.Module) -> bool:
    return type(module).__name__ == "Conv1D"  # transformers' linear layer for GPT-2.


def _is_linear(module: nn.Module) -> bool:
    # nn.MultiheadAttention reads the weight of this subclass, and never calls it.
    is_called = not isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear)
    is_linear = (isinstance(module, nn.Linear) and is_called) or _is_transposed(module)
    return is_linear and _has_plain_weight(module)


def _has_plain_weight(module: nn.Module) -> bool:
    return type(module._parameters.get("weight")) is nn.Parameter


def _is_stack_of_experts(module: nn.Module) -> bool:
    shapes = {name: tuple(parameter.shape) for name, parameter in module.named_parameters()}
    if shapes.keys() != {"gate_up_proj", "down_proj"} or len(shapes["down_proj"]) != 3:
        return False
    experts, hidden, width = shapes["down_proj"]
    return shapes["gate_up_proj"] == (experts, 2 * width, hidden) and getattr(module, "is_concatenated", True)


def _lora_factors(wrapper: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    for factor in ("lora_A", "lora_B"):
        for linear in getattr(wrapper, factor, {}).values():
            yield f"{factor}.weight", linear.weight


def _is_plain_lora(wrapper: nn.Module) -> bool:
    known = len(list(wrapper.base_layer.parameters())) + len(list(_lora_factors(wrapper)))
    return _is_linear(wrapper.base_layer) and known == len(list(wrapper.parameters()))


class Survey:
    def __init__(self, model: nn.Module) -> None:
        self.layers: list[Layer] = []
        self.tensors: dict[nn.Parameter, Described] = {}
        self.attentions: list[nn.Module] = []
        self._opaque: set[nn.Parameter] = set()
        self._visit(model, "")
        # A weight that is tied to something opaque cannot be split either.
        self.layers = [layer for layer in self.layers if layer.weight not in self._opaque]
        self.tensors = {key: tensor for key, tensor in self.tensors.items() if key not in self._opaque}

    @property
    def heads(self) -> tuple[int, int, int]:
        """Query heads, key heads and their size. With zeros, attention is not split by heads."""
        found = {_heads_of(attention) for attention in self.attentions}
        return found.pop() if len(found) == 1 else (0, 0, 0)

    def _visit(self, module: nn.Module, name: str) -> None:
        if hasattr(module, "q_proj"):
            self.attentions.append(module)
        if "base_layer" in module._modules and _is_plain_lora(module):
            self._add_layer(name, module, module.base_layer, "matrix")
        elif "base_layer" in module._modules or "modules_to_save" in module._modules:
            self._opaque.update(module.parameters())
        elif _is_linear(module):
            self._add_layer(name, module, module, "matrix")
        elif isinstance(module, nn.Embedding) and _has_plain_weight(module) and module.max_norm is None:
            self._add_layer(name, module, module, "embedding")
        elif _is_stack_of_experts(module):
            self.layers.append(Layer(name, module, module, module.down_proj))
            for key, parameter in module.named_parameters():
                self._add_tensor(parameter, f"{name}.{key}", "matrix")
        else:
            for key, parameter in module.named_parameters(recurse=False):
                if parameter.ndim < 2:
                    self._add_tensor(parameter, f"{name}.{key}", "vector")
            for key, child in module._modules.items():
                if child is not None:
                    self._visit(child, f"{name}.{key}" if name else key)

    def _add_layer(self, name: str, module: nn.Module, base: nn.Module, role: str) -> None:
        self.layers.append(Layer(name, module, base, base.weight))
        self._add_tensor(base.weight, f"{name}.weight", role, _is_transposed(base))
        owner = self.tensors[base.weight][0].removesuffix(".weight")  # Another layer's name, if it is tied.
        if getattr(base, "bias", None) is not None:
            self._add_tensor(base.bias, f"{owner}.bias", "vector")
        for key, factor in _lora_factors(module):
            self._add_tensor(factor, f"{owner}.{key}", "matrix")

    def _add_tensor(self, parameter: nn.Parameter, name: str, role: str, transposed: bool = False) -> None:
        self.tensors.setdefault(parameter, (name, list(parameter.shape), role, transposed))


def _heads_of(attention: Any) -> tuple[int, int, int]:
    """Zeros unless it is transformers' usual attention, in which only the projections depend on the count."""
    size = getattr(attention, "head_dim", 0)
    projections: list[Any] = [
        getattr(attention, name, None) for name in ("q_proj", "k_proj", "v_proj", "o_proj")
    ]
    if not size or None in projections or not hasattr(attention, "num_key_value_groups"):
        return 0, 0, 0
    projected = {parameter for projection in projections for parameter in projection.parameters()}
    if any(one.shape != (size,) for one in attention.parameters() if one not in projected):
        return 0, 0, 0
    return attention.q_proj.weight.shape[0] // size, attention.k_proj.weight.shape[0] // size, size
