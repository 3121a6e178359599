"""transformers' decoder layers, with their cheap activations recomputed in backward rather than saved.

Half of what a layer saves for backward is one elementwise operation away from tensors that are saved anyway:
the results of its norms, of its activation function and of its gate. After the layer has run, each of those
is replaced in the graph by a recipe: a function that computes it. Backward then repeats the same operations
on the same operands, so no bit changes.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node

from shoal import _native
from shoal._kernels.operands import are_plain

Recipe = Callable[[], Tensor]

_FEWEST_ELEMENTS = 2**16  # Of the layer's input. Smaller activations do not repay a walk through the graph.
# Other code may change an activation through `.data`, which leaves no trace in the graph.
_KNOWN_PACKAGES = ("torch.nn.", "transformers.", "peft.", "shoal.")
# For each kind of node: the inputs that may be recomputed, by position, and the attributes that save them.
_SLOTS = {
    "MulBackward0": {0: "self", 1: "other"},
    "MmBackward0": {0: "self"},
    "AddmmBackward0": {1: "mat1"},
    "_ProductBackward": {0: "tensors"},
}


def forward(layer: nn.Module, always: bool, *arguments: Any, **options: Any) -> Any:
    hidden: Any = arguments[0] if arguments else options.get("hidden_states")
    is_wanted = isinstance(hidden, Tensor) and torch.is_grad_enabled() and are_plain(hidden)
    if not (is_wanted and (always or hidden.numel() >= _FEWEST_ELEMENTS) and _runs_known_code(layer)):
        return type(layer).forward(layer, *arguments, **options)
    recipes = _Recipes(first_node=torch.autograd._get_sequence_nr())
    output = type(layer).forward(layer, *arguments, **options)
    recipes.swap_in(output[0] if isinstance(output, tuple) else output)
    return output


def is_in_one_unit(layer: nn.Module) -> bool:
    """Whether the layer's weights are gathered together. If not, a recipe could need a released one."""
    places = filter(None, map(_native.place_of, layer.parameters()))
    return len({engine.unit_of(index) for engine, index in places}) <= 1


def _runs_known_code(layer: nn.Module) -> bool:
    """Whether its code and hooks all come from known libraries, and no saved-tensor hooks are active."""
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
        return False
    if nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
        return False
    parts = [part for child in layer.children() for part in child.modules()]
    functions = [type(layer).forward]
    for part in parts:
        functions += (part.forward, *part._forward_hooks.values(), *part._forward_pre_hooks.values())
    modules = (getattr(getattr(function, "func", function), "__module__", "") for function in functions)
    return all(str(module).startswith(_KNOWN_PACKAGES) for module in modules)


class _Recipes:
    """Makes the recipes for one call of a layer, whose nodes have sequence numbers from `first_node` on.

    Afterwards only the nodes that need a recipe hold it. It caches its result, which is freed along with the
    last of those nodes' saved tensors.
    """

    def __init__(self, first_node: int) -> None:
        self._first_node = first_node
        self._made: dict[Node, Recipe | None] = {}

    def swap_in(self, output: Any) -> None:
        for node in self._nodes_behind(getattr(output, "grad_fn", None)):
            for number, name in _SLOTS.get(node.name(), {}).items():
                slot = getattr(node, f"_raw_saved_{name}")
                slot = slot[0] if name == "tensors" else slot
                # A tensor that was changed in place stays saved, so that autograd still checks it.
                is_intact = slot.unpack_hook is None and slot.data is not None and slot.data._version == 0
                if is_intact and (recipe := self._of(node.next_functions[number][0])):
                    slot.register_hooks(lambda _, recipe=recipe: recipe, lambda recipe: recipe())

    def _nodes_behind(self, last: Node | None) -> Iterator[Node]:
        waiting, seen = [last], set()
        while waiting:
            node = waiting.pop()
            if node and node._sequence_nr() >= self._first_node and node not in seen:
                seen.add(node)
                waiting += (source for source, _ in node.next_functions)
                yield node

    def _of(self, node: Node | None) -> Recipe | None:
        """The recipe for the node's output, if its operation is cheap and its operands are saved anyway."""
        if node is None or node._sequence_nr() < self._first_node:
            return None
        if node not in self._made:
            operation = self._operation_of(node)
            self._made[node] = operation and _once(operation, node._input_metadata[0])
        return self._made[node]

    def _operation_of(self, node: Node) -> Recipe | None:
        kind, sources = node.name(), [source for source, _ in node.next_functions]
        if kind in ("ViewBackward0", "ToCopyBackward0"):
            return self._of(sources[0])
        if kind == "SiluBackward0":
            return lambda: nn.functional.silu(node._saved_self)
        if kind == "GeluBackward0":
            return lambda: nn.functional.gelu(node._saved_self, approximate=node._saved_approximate)
        if kind == "MulBackward0":
            # A factor is saved only if the other one needs a gradient.
            left = self._of(sources[0]) or (sources[1] and (lambda: node._saved_self))
            right = self._of(sources[1]) or (sources[0] and (lambda: node._saved_other))
            return (lambda: left() * right()) if left and right else None
        return None


def _once(operation: Recipe, result: Any) -> Recipe:
    """Caches the operation, and gives its result the output's dtype and shape, as a cast or view did."""
    dtype, shape = result.dtype, result.shape
    return functools.cache(torch.no_grad()(lambda: operation().to(dtype).reshape(shape)))
