"""Gives a model a new native engine, once its optimizer's groups need other parameters or state."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import nn

from shoal import _native
from shoal._engine import untrained
from shoal._engine.hooks import Hooks
from shoal._engine.rules import Rules
from shoal._engine.stored_state import shard_to_host

if TYPE_CHECKING:
    from shoal._engine.engine import DeepSpeedEngine


def regroup(engine: "DeepSpeedEngine", rules: Rules, shard: Callable[[], Hooks]) -> None:
    """Collective. Masters, gradients and the TrainState carry over; the optimizer must hold its own state."""
    old, was_trained = engine._native, rules.layout
    old.apply_pending_updates()
    rules.lay_out()
    used = set(_native.gradient_stats(old, 0)[0])
    masters, gradients = {}, {}
    for number, (name, parameter) in enumerate(zip(old.names, old.tensors, strict=True)):
        if parameter in was_trained and parameter in rules.layout:
            masters[parameter] = shard_to_host(old.read(number, "master", True))
            if name in used:
                gradients[parameter] = shard_to_host(old.read(number, "gradient", True))
    gradients |= _take_gradients([p for p in rules.layout if p not in was_trained], engine)
    others = {p: p.grad for p in old.tensors if p not in was_trained and p not in rules.layout}
    del old
    engine._hooks.close()

    paused = [parameter for parameter in rules.layout if not parameter.requires_grad]
    for parameter in paused:
        parameter.requires_grad_(True)
    engine._hooks = shard()
    for parameter in paused:
        parameter.requires_grad_(False)

    new = engine._native
    new.state = engine._train_state
    for number, parameter in enumerate(new.tensors):
        if parameter in masters:
            new.write(number, "master", masters.pop(parameter).read(), True)
        if parameter in gradients:
            new.assign_gradient(number, gradients.pop(parameter).read())
            new.read(number, "gradient", True)  # This reduces it, so that only one is whole at a time.
        elif others.get(parameter) is not None:
            parameter.grad = others[parameter]
    engine._announce()


def _take_gradients(
    joining: list[nn.Parameter], engine: "DeepSpeedEngine"
) -> dict[nn.Parameter, _native.ShardedTensor]:
    """The gradients of parameters that join a group. Torch has held these, with the loss scale."""
    untrained.average_gradients(joining)
    factor = engine._native.loss_scale
    gradients = {}
    for parameter in joining:
        if (gradient := parameter.grad) is not None:
            gradients[parameter] = shard_to_host(gradient.detach().to_dense().to(torch.float32) / factor)
            parameter.grad = None
    return gradients
