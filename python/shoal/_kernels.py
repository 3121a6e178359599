"""Tunes a model's layers on a CPU.

nn.Linear gets Shoal's 16-bit products where those beat ATen's, and adds weight gradients straight into the
engine's. Attention computes in fp32 where 16 bits are slow.
"""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from shoal import _native, _world

_SWITCH = "SHOAL_TUNED_LAYERS"

# With these, oneDNN multiplies 16-bit values directly, whereas Shoal's kernels widen them to fp32.
_NATIVE_INSTRUCTIONS = {
    torch.bfloat16: {"amx_bf16", "avx512_bf16", "bf16"},
    torch.float16: {"amx_fp16", "avx512_fp16", "asimdhp"},
}
_DTYPES = (torch.float32, *_NATIVE_INSTRUCTIONS)

Choice = Callable[[Tensor, Tensor], bool]  # Whether an input and a weight get the tuned layer.


@functools.cache
def _slow_dtypes() -> frozenset[torch.dtype]:
    cpu = set(re.findall(r"\w+", Path("/proc/cpuinfo").read_text().partition("\n\n")[0]))
    return frozenset(dtype for dtype, instructions in _NATIVE_INSTRUCTIONS.items() if not instructions & cpu)


def _wins(x: Tensor, weight: Tensor) -> bool:
    """By rule rather than by timing, so that a run gives the same bits every time."""
    rows = x.numel() // weight.shape[1]
    if x.dtype == torch.float32:  # The gain is the gradient's copy that the sink saves.
        return bool(weight.requires_grad and torch.is_grad_enabled() and weight.numel() >= 2**17)
    # Small products do not repay a call from Python, and ATen is good at a forward pass of one vector.
    is_large = rows * weight.numel() >= 2**17 and (rows >= 4 or torch.is_grad_enabled())
    return bool(is_large and x.dtype in _slow_dtypes())


def _always(x: Tensor, weight: Tensor) -> bool:
    return True


def install(model: nn.Module) -> None:
    """Leaves alone any layer whose forward is not its class's own."""
    switch = os.environ.get(_SWITCH) or "auto"
    if switch not in ("auto", "0", "1"):
        raise _native.InputError(f'{_SWITCH} is "{switch}"; use 0 for never, 1 for always, or auto')
    if switch == "0" or _world.device().type != "cpu" or not _native.has_cpu_kernels(torch.empty(0)):
        return
    for layer in model.modules():
        if "forward" in vars(layer):
            continue
        if type(layer).forward is nn.Linear.forward:
            layer.forward = functools.partial(_forward, layer, _wins if switch == "auto" else _always)
        elif type(layer).__module__.startswith("transformers.") and type(layer).__name__.endswith(
            "Attention"
        ):
            layer.forward = functools.partial(
                _attend, layer, _DTYPES[1:] if switch == "1" else _slow_dtypes()
            )


class _WideAttention(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, dtypes: Container[torch.dtype]) -> None:
        super().__init__()
        self._dtypes = dtypes

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if function is not nn.functional.scaled_dot_product_attention or len(arguments) < 3:
            return function(*arguments, **options)
        is_cast = torch.is_autocast_enabled("cpu")
        dtype = torch.get_autocast_dtype("cpu") if is_cast else arguments[0].dtype
        # For a few queries, widening all the keys costs more than it saves.
        if dtype not in self._dtypes or arguments[0].shape[-2] < 4:
            return function(*arguments, **options)

        def widened(value: Any) -> Any:
            return value.float() if isinstance(value, Tensor) and value.dtype == dtype else value

        with torch.autocast("cpu", enabled=False):
            wide = function(*map(widened, arguments), **{name: widened(one) for name, one in options.items()})
        return wide.to(dtype)


def _attend(layer: nn.Module, dtypes: Container[torch.dtype], *arguments: Any, **options: Any) -> Any:
    is_narrow = torch.is_autocast_enabled("cpu") or any(one.dtype in dtypes for one in layer.parameters())
    with (
        _WideAttention(dtypes)
        if is_narrow and not torch.compiler.is_compiling()
        else contextlib.nullcontext()
    ):
        return type(layer).forward(layer, *arguments, **options)


def _forward(layer: nn.Linear, choice: Choice, input: Tensor) -> Tensor:
    operands: tuple[Any, ...] = (input, layer.weight, layer.bias)
    if _is_plain(*operands[:2]):
        if torch.is_autocast_enabled("cpu"):
            dtype = torch.get_autocast_dtype("cpu")
            operands = tuple(None if one is None else one.to(dtype) for one in operands)
        if all(one is None or one.dtype == operands[0].dtype for one in operands) and choice(*operands[:2]):
            return _Product.apply(*operands)
    return nn.functional.linear(*operands)


def _is_plain(x: Tensor, weight: Tensor) -> bool:
    """Whether they are ordinary CPU tensors that fit, with nothing tracing them. ATen words any error."""
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        return False
    if torch._C._are_functorch_transforms_active() or torch._C._len_torch_dispatch_stack():
        return False
    return (
        all(type(one) in (Tensor, nn.Parameter) and one.is_cpu for one in (x, weight))
        and x.layout == weight.layout == torch.strided
        and x.dtype in _DTYPES
        and not x.is_nested
        and weight.ndim == 2
        and x.shape[-1:] == weight.shape[1:]
        and weight.numel() * x.numel() > 0
    )


def _rows(tensor: Tensor) -> Tensor:
    """As a matrix with one stride of 1."""
    matrix = tensor.reshape(-1, tensor.shape[-1])
    return matrix if 1 in matrix.stride() and 0 not in matrix.stride() else matrix.contiguous()


def _multiply_into(out: Tensor, a: Tensor, b: Tensor, accumulate: bool) -> None:
    if a.dtype == torch.float32:  # Shoal's are no faster.
        out.addmm_(a, b, beta=int(accumulate))
    else:
        _native.multiply_into(out, a, b, accumulate)


class _Product(torch.autograd.Function):  # type: ignore[misc]
    """x times the transposed weight, plus the bias. Its backward is made of itself, so it has one too."""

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
    """Its engine's fp32 gradient, unless a hook, torch.autograd.grad or create_graph wants this one."""
    if weight is None or torch.is_grad_enabled():
        return None
    if weight._backward_hooks or weight._post_accumulate_grad_hooks:
        return None
    return _native.gradient_sink(weight) if torch.autograd._is_checkpoint_valid() else None
