"""Makes a plain `loss.backward()` divide the loss by the accumulation, as engine.backward does.

Hooks, inputs and other optimizers' parameters then see the gradients that they would under DeepSpeed. That
divides the gradient at the model's outputs; Shoal divides it at the loss, which also covers terms such as a
penalty on the weights. Autograd has no hook for that point, so torch.autograd.backward is wrapped.

A backward that the wrapper leaves alone still gives the right update, since the native engine then divides
the sums itself. That is so if the graph goes through no unit, or through engines whose accumulations differ.
"""

import collections
import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shoal._engine.hooks import Hooks

IS_DIVIDED = "shoal_is_divided"  # In the metadata of the node that engine.scale() adds.
_TORCH_BACKWARD = torch.autograd.backward


def _engines_reached(roots: Sequence[Tensor], among: set[Hooks]) -> set[Hooks]:
    """Searches the graph breadth first, since a model's outputs are usually a few nodes from the loss."""
    waiting, seen = collections.deque(root.grad_fn for root in roots), {None}
    found: set[Hooks] = set()
    while waiting and found != among:
        if (node := waiting.popleft()) in seen:
            continue
        if IS_DIVIDED in node.metadata:
            return set()
        if Hooks in node.metadata and (hooks := node.metadata[Hooks]()) in among:
            found.add(hooks)
        seen.add(node)
        waiting.extend(source for source, _ in node.next_functions)
    return found


def _as_list(tensors: Any) -> list[Any]:
    return list(tensors) if isinstance(tensors, Sequence) else [tensors]


@functools.wraps(_TORCH_BACKWARD)
def _backward(tensors: Any, grad_tensors: Any = None, *arguments: Any, **options: Any) -> Any:
    training = {hooks for hooks in Hooks.open() if hooks.divisor}
    is_nested = torch._C._current_graph_task_id() != -1  # As under reentrant checkpointing.
    roots = _as_list(tensors)
    seeds = [None] * len(roots) if grad_tensors is None else _as_list(grad_tensors)
    may_divide = not is_nested and any(hooks.divisor > 1 for hooks in training)
    # Torch words the error for any other arguments.
    is_valid = len(seeds) == len(roots) and all(
        isinstance(root, Tensor) and (seed is not None or root.numel() == 1)
        for root, seed in zip(roots, seeds, strict=True)
    )
    reached = _engines_reached(roots, training) if may_divide and is_valid else set()
    if len(divisors := {hooks.divisor for hooks in reached}) != 1:
        return _TORCH_BACKWARD(tensors, grad_tensors, *arguments, **options)
    divisor = divisors.pop()
    seeds = [
        (torch.ones_like(root) if seed is None else seed) / divisor
        for root, seed in zip(roots, seeds, strict=True)
    ]
    with contextlib.ExitStack() as stack:
        for hooks in reached:
            hooks.engine.set_divisor(1)
            stack.callback(hooks.engine.set_divisor, divisor)
        return _TORCH_BACKWARD(roots, seeds, *arguments, **options)


def install() -> None:
    torch.autograd.backward = _backward
