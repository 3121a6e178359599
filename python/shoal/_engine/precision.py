"""Which of a model's parameters stay in fp32 when the rest take 16 bits."""

import re

import torch
from torch import nn

# The lists by which a transformers model names them, for each dtype.
_LISTS = {
    torch.bfloat16: ["_keep_in_fp32_modules_strict"],
    torch.float16: ["_keep_in_fp32_modules_strict", "_keep_in_fp32_modules"],
}


def named_by(module: nn.Module, dtype: torch.dtype | None) -> list[nn.Parameter]:
    """The parameters that the module's own lists name. As in transformers, part of a name is enough."""
    patterns = [pattern for name in _LISTS.get(dtype, ()) for pattern in getattr(module, name, None) or ()]
    if not patterns:
        return []
    named = re.compile("|".join(pattern.replace("*", ".*") for pattern in patterns))
    return [parameter for name, parameter in module.named_parameters() if named.search(name)]


def kept_in_fp32(model: nn.Module, dtype: torch.dtype) -> set[nn.Parameter]:
    return {parameter for module in model.modules() for parameter in named_by(module, dtype)}
