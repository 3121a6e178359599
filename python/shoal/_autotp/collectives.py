"""Adds the all-reduces and all-gathers with which split layers compute what the whole layers did."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from shoal import _native
from shoal._autotp.survey import Layer, Survey
from shoal._native import Style


def connect(
    model: nn.Module, found: Survey, splits: dict[nn.Parameter, _native.Split], group: _native.Communicator
) -> None:
    ranks = _native.TensorGroup(group)
    for layer in {layer.module: layer for layer in found.layers}.values():
        split = splits[layer.weight]
        if split.style == Style.WHOLE:
            continue
        _resize(layer.base)
        if isinstance(layer.base, nn.Embedding):
            _connect_embedding(layer, split, ranks)
        elif split.style in (Style.GATHERED_COLUMN, Style.VOCABULARY):
            layer.module.register_forward_hook(functools.partial(_gather, layer, split, ranks), prepend=True)
        elif split.style != Style.COLUMN:
            if split.style == Style.SLICING_ROW:
                layer.module.register_forward_pre_hook(functools.partial(_slice_input, *split.own[0]))
            hook = functools.partial(_sum, layer, group.rank > 0, ranks)
            layer.module.register_forward_hook(hook, prepend=True)
    for attention in found.attentions:
        query = splits.get(getattr(attention.q_proj, "weight", None))
        if query is not None and query.style == Style.COLUMN:
            _count_own_heads(attention)
    _check_first_batch(model, group)


def _resize(base: nn.Module) -> None:
    if isinstance(base, nn.Linear):
        base.out_features, base.in_features = base.weight.shape
    elif hasattr(base, "nf"):
        base.nx, base.nf = base.weight.shape


def _count_own_heads(attention: nn.Module) -> None:
    width = attention.q_proj.weight.shape[0]
    queries, keys = width // attention.head_dim, attention.k_proj.weight.shape[0] // attention.head_dim
    own = {
        "num_key_value_groups": queries // keys,
        "num_heads": queries,
        "num_attention_heads": queries,
        "num_key_value_heads": keys,
        "hidden_size": width,
    }
    for name in own.keys() & vars(attention).keys():
        setattr(attention, name, own[name])


def _slice_input(begin: int, end: int, module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return inputs[0][..., begin:end].contiguous(), *inputs[1:]


def _gather(
    layer: Layer, split: _native.Split, ranks: _native.TensorGroup, module: nn.Module, _: Any, output: Tensor
) -> Tensor:
    return ranks.gather(output, split, layer.name)


def _sum(
    layer: Layer, drops_bias: bool, ranks: _native.TensorGroup, module: nn.Module, _: Any, output: Tensor
) -> Tensor:
    """Every rank has added the whole bias, so all but the first subtract it before the all-reduce."""
    bias = getattr(layer.base, "bias", None)
    if drops_bias and bias is not None:
        output = output - bias.to(output.dtype)
    return ranks.sum(output, layer.name)


def _connect_embedding(layer: Layer, split: _native.Split, ranks: _native.TensorGroup) -> None:
    table = layer.base
    begin, end = split.own[0]
    if table.padding_idx is not None:
        table.padding_idx = table.padding_idx - begin if begin <= table.padding_idx < end else None
    table.num_embeddings = end - begin
    table.forward = functools.partial(_look_up, table.forward, layer.name, split, ranks)


def _look_up(
    own_rows: Callable[[Tensor], Tensor],
    name: str,
    split: _native.Split,
    ranks: _native.TensorGroup,
    input: Tensor,
) -> Tensor:
    begin, end = split.own[0]
    # An id outside the whole table counts as local, so that every rank raises torch's error.
    foreign = ((input < begin) & (input >= 0)) | ((input >= end) & (input < split.extent))
    rows = own_rows((input - begin).masked_fill(foreign, 0))
    return ranks.sum(rows.masked_fill(foreign.unsqueeze(-1), 0), name)


def _check_first_batch(model: nn.Module, group: _native.Communicator) -> None:
    """Different batches would not fail: their activations would be summed into nonsense."""

    def check(module: nn.Module, args: Any, kwargs: Any) -> None:
        handle.remove()
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        sums = [one.detach().cpu().double().nan_to_num(0, 0, 0).flatten().cumsum(0).sum() for one in tensors]
        own = torch.tensor([sum(sums)], dtype=torch.float64)
        first = own.clone()
        group.broadcast(first, 0, "the first batch")
        if _native.TensorGroup(group).sum((~own.isclose(first, rtol=1e-9)).float(), "the first batch").item():
            raise _native.InputError(
                f"the {group.size} ranks of a tensor-parallel group were given different batches; choose the "
                f"data by rank // {group.size}, and seed any shuffle or mask alike"
            )

    handle = model.register_forward_pre_hook(check, with_kwargs=True)
