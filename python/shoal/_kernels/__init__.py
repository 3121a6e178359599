"""Gives a model's layers Shoal's CPU kernels, where those beat ATen's in speed or memory."""

import functools
import os

import torch
from torch import nn

from shoal import _native, _world
from shoal._kernels import attention, linear, loss, recompute

_SWITCH = "SHOAL_TUNED_LAYERS"


def install(model: nn.Module) -> None:
    """Replaces the forward of each layer that has a tuned form, unless the script has replaced it already."""
    switch = os.environ.get(_SWITCH) or "auto"
    if switch not in ("auto", "0", "1"):
        raise _native.InputError(f'{_SWITCH} is "{switch}"; use 0 for never, 1 for always, or auto')
    if switch == "0" or _world.device().type != "cpu" or not _native.has_cpu_kernels(torch.empty(0)):
        return
    for layer in model.modules():
        if loss.is_stock(layer):
            layer.loss_function = functools.partial(loss.loss_function, layer)
        if "forward" in vars(layer):
            continue
        kind = type(layer)
        name = kind.__name__ if kind.__module__.startswith("transformers.") else ""
        if kind.forward is linear.TORCH_FORWARD:
            layer.forward = functools.partial(linear.forward, layer, switch == "1")
        elif name.endswith("Attention"):
            layer.forward = functools.partial(attention.forward, layer, switch == "1")
        elif name.endswith("DecoderLayer") and recompute.is_in_one_unit(layer):
            layer.forward = functools.partial(recompute.forward, layer, switch == "1")


def uninstall(model: nn.Module) -> None:
    """Gives the layers their own methods back, so that a pickle of the model does not refer to Shoal."""
    tuned = linear.forward, attention.forward, recompute.forward, loss.loss_function
    for layer in model.modules():
        for name in ("forward", "_loss_function"):
            if getattr(vars(layer).get(name), "func", None) in tuned:
                del vars(layer)[name]
