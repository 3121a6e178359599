"""nn.Linear on Shoal's matrix products. The weight's gradient is added straight into the engine's buffer."""

from typing import Any

import torch
from torch import Tensor, nn

from shoal import _native
from shoal._kernels.operands import are_plain, slow_dtypes

TORCH_FORWARD = nn.Linear.forward


def forward(layer: nn.Linear, always: bool, input: Tensor) -> Tensor:
    if type(layer).forward is not TORCH_FORWARD:  # The script has since replaced or patched the class.
        return type(layer).forward(layer, input)
    operands: tuple[Any, ...] = (input, layer.weight, layer.bias)
    # Operands that do not fit go to ATen, so that the error is torch's own.
    if are_plain(*operands[:2]) and operands[1].ndim == 2 and input.shape[-1:] == operands[1].shape[1:]:
        if torch.is_autocast_enabled("cpu"):
            dtype = torch.get_autocast_dtype("cpu")
            operands = tuple(None if one is None else one.to(dtype) for one in operands)
        is_one_dtype = all(one is None or one.dtype == operands[0].dtype for one in operands)
        if is_one_dtype and (always or _wins(*operands[:2])):
            return _Product.apply(*operands)
    return nn.functional.linear(*operands)


def _wins(x: Tensor, weight: Tensor) -> bool:
    """Whether `_Product` is faster. A rule decides, not a timing, so that every run gives the same bits."""
    rows = x.numel() // weight.shape[1]
    is_trained = weight.requires_grad and torch.is_grad_enabled()
    if x.dtype == torch.float32 and is_trained and weight.numel() >= 2**17:
        return True  # Even on ATen's products, it saves a copy of the weight's gradient.
    # Small products do not repay a call from Python, and ATen is good at a forward pass of one vector.
    is_large = rows * weight.numel() >= 2**17 and (rows >= 4 or torch.is_grad_enabled())
    return bool(is_large and x.dtype in slow_dtypes())


def _rows(tensor: Tensor) -> Tensor:
    """The tensor as a matrix of its last dimension, with a stride of 1 as the kernels need."""
    matrix = tensor.reshape(-1, tensor.shape[-1])
    return matrix if 1 in matrix.stride() and 0 not in matrix.stride() else matrix.contiguous()


def _multiply_into(out: Tensor, a: Tensor, b: Tensor, accumulate: bool) -> None:
    if a.dtype == torch.float32 and a.dtype not in slow_dtypes():
        out.addmm_(a, b, beta=int(accumulate))
    else:
        _native.multiply_into(out, a, b, accumulate)


class _Product(torch.autograd.Function):  # type: ignore[misc]
    """x times the transposed weight, plus the bias. Backward uses it too, so second derivatives work."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x_needed, weight_needed, _ = context.needs_input_grad
        context.save_for_backward(x if weight_needed else None, weight if x_needed else None)
        context.weight = weight if isinstance(weight, nn.Parameter) else None
        out = x.new_empty((*x.shape[:-1], weight.shape[0]))
        if bias is not None:
            out.copy_(bias)
        _multiply_into(out.view(-1, weight.shape[0]), _rows(x), _rows(weight).t(), bias is not None)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = context.saved_tensors
        x_needed, weight_needed, bias_needed = context.needs_input_grad
        rows = _rows(gradient)
        for_x = _Product.apply(rows.view(gradient.shape), weight.t(), None) if x_needed else None
        for_weight = None
        if weight_needed and (sink := _sink_of(context.weight)) is not None:
            _multiply_into(sink, rows.t(), _rows(x), True)
        elif weight_needed:
            for_weight = _Product.apply(rows.t(), _rows(x).t(), None)
        return for_x, for_weight, rows.sum(0) if bias_needed else None


def _sink_of(weight: nn.Parameter | None) -> Tensor | None:
    """The engine's fp32 gradient buffer. None if a hook, autograd.grad or create_graph needs a tensor."""
    if weight is None or torch.is_grad_enabled():
        return None
    if weight._backward_hooks or weight._post_accumulate_grad_hooks:
        return None
    return _native.gradient_sink(weight) if torch.autograd._is_checkpoint_valid() else None
