"""Makes a plain `loss.backward()` divide the loss by the accumulation, as engine.backward does.

Hooks, inputs and other optimizers' parameters then see the gradients that they would under DeepSpeed. That
divides the gradient at the model's outputs; Shoal divides it at the loss, which also covers terms such as a
penalty on the weights. Autograd has no hook for that point, so torch.autograd.backward is wrapped.

The updates do not depend on the wrapper. Each native engine is told what has been done to the loss, and
divides its own gradients by whatever remains.
"""

import collections
import functools
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from shoal._engine.compiler import never_compiled
from shoal._engine.foreign import replacing
from shoal._engine.hooks import Hooks

_IS_DIVIDED = "shoal_is_divided"  # In the metadata of the node that engine.scale() adds.
_TORCH_BACKWARD = torch.autograd.backward
_thread = threading.local()


@never_compiled
def expect_loss(divided_by: int = 1, loss_scale: float | None = None) -> None:
    """Tells all engines what has been done to the next backward's loss, which may go through any of them."""
    for hooks in Hooks.training():
        scale = 1 if loss_scale is None else loss_scale / hooks.engine.loss_scale
        hooks.engine.set_divisor(scale * hooks.accumulation / divided_by)


def mark_scaled(loss: Tensor, divided_by: int, loss_scale: float) -> None:
    """Keeps the wrapper and the native engines from dividing the result of engine.scale() again."""

    def begin(_: Tensor) -> None:
        expect_loss(divided_by, loss_scale)
        torch.autograd.Variable._execution_engine.queue_callback(expect_loss)

    loss.register_hook(begin)
    loss.grad_fn.metadata[_IS_DIVIDED] = True


@never_compiled
def _accumulation_of(roots: Sequence[Tensor]) -> int:
    """That of the engines whose models the graph calls. It is 1 if they differ, or if there are none."""
    unseen, found = set(Hooks.training()), set()
    if all(hooks.accumulation == 1 for hooks in unseen):
        return 1
    # Breadth first, since a model's outputs are usually a few nodes from the loss.
    waiting, seen = collections.deque(root.grad_fn for root in roots), {None}
    while waiting and unseen:
        if (node := waiting.popleft()) in seen:
            continue
        if _IS_DIVIDED in node.metadata:
            return 1
        if Hooks in node.metadata and (hooks := node.metadata[Hooks]()) in unseen:
            unseen.remove(hooks)
            found.add(hooks.accumulation)
        seen.add(node)
        waiting.extend(source for source, _ in node.next_functions)
    return found.pop() if len(found) == 1 else 1


def _as_list(tensors: Any) -> list[Any]:
    return list(tensors) if isinstance(tensors, Sequence) else [tensors]


@functools.wraps(_TORCH_BACKWARD)
def _backward(tensors: Any, grad_tensors: Any = None, *arguments: Any, **options: Any) -> Any:
    # Reentrant checkpointing calls this inside another backward. Under a torch function mode, such as
    # `with torch.device(...)`, torch's function calls it a second time for the same backward.
    is_nested = torch._C._current_graph_task_id() != -1 or getattr(_thread, "has_divided", False)
    roots = _as_list(tensors)
    seeds = [None] * len(roots) if grad_tensors is None else _as_list(grad_tensors)
    # Torch words the error for any other arguments.
    is_valid = len(seeds) == len(roots) and all(
        isinstance(root, Tensor) and (seed is not None or root.numel() == 1)
        for root, seed in zip(roots, seeds, strict=True)
    )
    if is_nested or not is_valid or (accumulation := _accumulation_of(roots)) == 1:
        return _TORCH_BACKWARD(tensors, grad_tensors, *arguments, **options)
    seeds = [
        (torch.ones_like(root) if seed is None else seed) / accumulation
        for root, seed in zip(roots, seeds, strict=True)
    ]
    expect_loss(accumulation)
    try:
        with replacing(_thread, has_divided=True):
            return _TORCH_BACKWARD(roots, seeds, *arguments, **options)
    finally:
        expect_loss()


def install() -> None:
    torch.autograd.backward = never_compiled(_backward, recursive=False)
