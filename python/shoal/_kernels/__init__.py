"""Gives a model's layers Shoal's CPU kernels, where those beat ATen's."""

import functools
import os

import torch
from torch import nn

from shoal import _native, _world
from shoal._kernels import attention, linear

_SWITCH = "SHOAL_TUNED_LAYERS"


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
        kind = type(layer)
        if kind.forward is nn.Linear.forward:
            layer.forward = functools.partial(linear.forward, layer, switch == "1")
        elif kind.__module__.startswith("transformers.") and kind.__name__.endswith("Attention"):
            layer.forward = functools.partial(attention.forward, layer, switch == "1")
