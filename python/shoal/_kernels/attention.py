"""transformers' attention layers, with their scaled_dot_product_attention sent to Shoal's kernel."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from shoal import _native
from shoal._kernels.operands import are_plain, slow_dtypes

_FEWEST_QUERIES = 4  # For fewer, copying all the keys costs more than it saves.
_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def forward(layer: nn.Module, always: bool, *arguments: Any, **options: Any) -> Any:
    hidden = arguments[0] if arguments else options.get("hidden_states")
    is_short = isinstance(hidden, Tensor) and hidden.ndim == 3 and hidden.shape[1] < _FEWEST_QUERIES
    if is_short or torch.compiler.is_compiling():
        return type(layer).forward(layer, *arguments, **options)
    with _Redirection(always):
        return type(layer).forward(layer, *arguments, **options)


class _Redirection(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, always: bool) -> None:
        super().__init__()
        self._always = always

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), options: Any = None) -> Any:
        options = options or {}
        if function is nn.functional.scaled_dot_product_attention and 3 <= len(arguments) <= len(_PARAMETERS):
            is_cast = torch.is_autocast_enabled("cpu")
            dtype = torch.get_autocast_dtype("cpu") if is_cast else arguments[0].dtype
            if are_plain(*arguments[:3]) and (self._always or dtype in (torch.float32, *slow_dtypes())):
                with torch.autocast("cpu", enabled=False):
                    return _attend(dtype, dict(zip(_PARAMETERS, arguments, strict=False)) | options)
        return function(*arguments, **options)


def _attend(dtype: torch.dtype, call: dict[str, Any]) -> Tensor:
    if not _is_plainly_causal(**call):  # ATen's kernel takes the rest, in fp32, where it is fast.
        wide = {
            name: one.float() if getattr(one, "dtype", None) == dtype else one for name, one in call.items()
        }
        return nn.functional.scaled_dot_product_attention(**wide).to(dtype)
    heads = [call[name].to(dtype).transpose(1, 2).contiguous() for name in _PARAMETERS[:3]]
    scale = call.get("scale")
    return _Causal.apply(*heads, heads[0].shape[-1] ** -0.5 if scale is None else scale).transpose(1, 2)


def _is_plainly_causal(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> bool:
    """Whether it is causal self-attention without a mask or dropout, over [rows, heads, tokens, size]."""
    if not options.get("is_causal") or options.get("attn_mask") is not None or options.get("dropout_p"):
        return False
    if query.ndim != 4 or query[:, :1].shape != key[:, :1].shape or key.shape != value.shape:
        return False
    heads, key_heads = query.shape[1], key.shape[1]
    return bool(heads == key_heads or (options.get("enable_gqa") and heads % key_heads == 0))


class _Causal(torch.autograd.Function):  # type: ignore[misc]
    """Skips more of the masked scores than ATen does. Tensors are [rows, tokens, heads, head size]."""

    @staticmethod
    def forward(context: Any, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        out, log_sums = _native.CausalAttention(queries, keys, values, scale).forward()
        context.save_for_backward(queries, keys, values, out, log_sums)
        context.scale = scale
        return out.view(queries.shape)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, out, log_sums = context.saved_tensors
        if torch.is_grad_enabled():
            return *_gradients_with_a_graph([queries, keys, values], context.scale, gradient), None
        attention = _native.CausalAttention(queries, keys, values, context.scale)
        gradients = attention.backward(out, log_sums, gradient.reshape(out.shape).contiguous())
        return (
            gradients[0].view(queries.shape),
            gradients[1].view(keys.shape),
            gradients[2].view(keys.shape),
            None,
        )


def _gradients_with_a_graph(inputs: list[Tensor], scale: float, gradient: Tensor) -> list[Tensor]:
    """For create_graph=True. Only ATen's math backend has a second derivative."""
    wide = [one.float() if one.requires_grad else one.float().detach().requires_grad_() for one in inputs]
    heads = [one.transpose(1, 2) for one in wide]
    with torch.autocast("cpu", enabled=False), sdpa_kernel(SDPBackend.MATH):
        out = nn.functional.scaled_dot_product_attention(*heads, is_causal=True, scale=scale, enable_gqa=True)
    found = torch.autograd.grad(out.transpose(1, 2), wide, gradient.float(), create_graph=True)
    return [one.to(gradient.dtype) for one in found]
