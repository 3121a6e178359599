"""Gives a model's nn.Linear layers Shoal's CPU products, where those beat ATen's."""

import functools
import os
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shoal import _native

_SWITCH = "SHOAL_TUNED_LINEAR"

# With these, oneDNN multiplies 16-bit values directly, whereas Shoal's kernels widen them to fp32.
_NATIVE_INSTRUCTIONS = {
    torch.bfloat16: {"amx_bf16", "avx512_bf16", "bf16"},
    torch.float16: {"amx_fp16", "avx512_fp16", "asimdhp"},
}
_FEWEST_ROWS = {torch.float32: 16, torch.bfloat16: 4, torch.float16: 4}  # Below that, packing costs too much.


@functools.cache
def _winning_dtypes() -> frozenset[torch.dtype]:
    """By rule rather than by timing, so that a run gives the same bits every time."""
    cpu = set(re.findall(r"\w+", Path("/proc/cpuinfo").read_text().partition("\n\n")[0]))
    narrow = {dtype for dtype, instructions in _NATIVE_INSTRUCTIONS.items() if not instructions & cpu}
    # ATen's fp32 products are MKL's, which keeps its best kernels for Intel's processors.
    return frozenset(narrow | {torch.float32} if "AuthenticAMD" in cpu else narrow)


def install(model: nn.Module) -> None:
    """Leaves alone any layer whose forward is not nn.Linear's own."""
    switch = os.environ.get(_SWITCH) or "auto"
    if switch not in ("auto", "0", "1"):
        raise _native.InputError(f'{_SWITCH} is "{switch}"; use 0 for never, 1 for always, or auto')
    if switch == "0" or not _native.has_cpu_kernels(torch.empty(0, device="cpu")):
        return
    fewest_rows = dict.fromkeys(_FEWEST_ROWS, 0)
    if switch == "auto":
        fewest_rows = {dtype: _FEWEST_ROWS[dtype] for dtype in _winning_dtypes()}
    for layer in model.modules():
        if type(layer).forward is nn.Linear.forward and "forward" not in vars(layer):
            layer.forward = functools.partial(_forward, layer, fewest_rows)


def _forward(layer: nn.Linear, fewest_rows: dict[torch.dtype, int], input: Tensor) -> Tensor:
    operands = (input, layer.weight, layer.bias)
    if _is_plain(*operands):
        if torch.is_autocast_enabled("cpu"):
            dtype = torch.get_autocast_dtype("cpu")
            operands = tuple(None if one is None else one.to(dtype) for one in operands)
        x, weight, _ = operands
        same_dtype = all(one is None or one.dtype == x.dtype for one in operands)
        if same_dtype and x.dtype in fewest_rows and x.numel() >= fewest_rows[x.dtype] * weight.shape[1]:
            return _Product.apply(*operands)
    return nn.functional.linear(*operands)


def _is_plain(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """Whether they are ordinary CPU tensors that fit, with nothing tracing them. ATen words any error."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    if torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack():
        return False
    return (
        all(type(one) in (Tensor, nn.Parameter) and one.is_cpu for one in (x, weight))
        and x.layout == weight.layout == torch.strided
        and x.dtype in _FEWEST_ROWS
        and not x.is_nested
        and weight.ndim == 2
        and x.shape[-1:] == weight.shape[1:]
        and x.numel() > 0
    )


def _rows(tensor: Tensor) -> Tensor:
    """As a matrix with one stride of 1."""
    matrix = tensor.reshape(-1, tensor.shape[-1])
    return matrix if 1 in matrix.stride() and 0 not in matrix.stride() else matrix.contiguous()


class _Product(torch.autograd.Function):
    """x times the transposed weight, plus the bias. Its backward is made of itself, so it has one too."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x_needed, weight_needed, _ = context.needs_input_grad
        context.save_for_backward(x if weight_needed else None, weight if x_needed else None)
        context.weight = weight if isinstance(weight, nn.Parameter) else None
        out = x.new_empty((*x.shape[:-1], weight.shape[0]))
        if bias is not None:
            out.copy_(bias)
        _native.multiply_into(out.view(-1, weight.shape[0]), _rows(x), _rows(weight).t(), bias is not None)
        return out

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = context.saved_tensors
        x_needed, weight_needed, bias_needed = context.needs_input_grad
        rows = _rows(gradient)
        for_x = _Product.apply(rows.view(gradient.shape), weight.t(), None) if x_needed else None
        for_weight = None
        if weight_needed and (sink := _sink_of(context.weight)) is not None:
            _native.multiply_into(sink, rows.t(), _rows(x), True)
        elif weight_needed:
            for_weight = _Product.apply(rows.t(), _rows(x).t(), None)
        return for_x, for_weight, rows.sum(0) if bias_needed else None


def _sink_of(weight: nn.Parameter | None) -> Tensor | None:
    """Its engine's fp32 gradient, unless a hook, torch.autograd.grad or create_graph wants this one."""
    if weight is None or weight._backward_hooks or torch.is_grad_enabled():
        return None
    return _native.gradient_sink(weight) if torch.autograd._is_checkpoint_valid() else None
