"""Parameters that need a gradient but are in none of the engine's groups, and other optimizers over a model.

Torch keeps those gradients, and the ranks average them as DistributedDataParallel would.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from shoal import _native, _world
from shoal._engine import parameters
from shoal._engine.compiler import never_compiled
from shoal._engine.foreign import is_inside_step
from shoal._native import InputError

_DENSE, _SPARSE = 1, 2


def _all_reduce(values: Tensor, maximum: bool = False) -> Tensor:
    _world.TorchGroup(dist.group.WORLD).all_reduce(values, maximum)
    return values


def mean_over_ranks(loss: Any) -> Any:
    if loss is None or dist.get_world_size() == 1:
        return loss
    mean = _all_reduce(torch.as_tensor(loss).detach().to(_world.device(), copy=True)) / dist.get_world_size()
    return mean if torch.is_tensor(loss) else mean.item()


def rows_in(gradient: Tensor) -> Tensor:
    """A mask of the rows that a sparse gradient lists, or in which a dense one is not 0."""
    if not gradient.is_sparse:
        return gradient.reshape(len(gradient), -1).any(1)
    mask = torch.zeros(len(gradient), dtype=torch.bool, device=gradient.device)
    return mask.index_fill_(0, gradient._indices()[0], True)


def as_sparse(gradient: Tensor, mask: Tensor) -> Tensor:
    """Collective. Makes a sparse gradient of the rows that are in any rank's mask."""
    rows = _all_reduce(mask.int(), maximum=True).nonzero().T
    return torch.sparse_coo_tensor(rows, gradient[rows[0]], gradient.shape, check_invariants=False).coalesce()


def average_gradients(among: Iterable[nn.Parameter]) -> None:
    """Collective. Replaces each gradient with its mean over the ranks, so a second call changes nothing."""
    wanted = [
        parameter
        for parameter in among
        if parameter.requires_grad and parameter not in parameters.tensor_parallel
    ]
    if not wanted or dist.get_world_size() == 1:
        return
    own = [0 if p.grad is None else _SPARSE if p.grad.is_sparse else _DENSE for p in wanted]
    kinds = _all_reduce(torch.tensor(own, device=_world.device()), maximum=True).tolist()
    for parameter, kind in zip(wanted, kinds, strict=True):
        if not kind:
            continue
        if (gradient := parameter.grad) is None:
            gradient = torch.zeros(parameter.shape, dtype=parameter.dtype, device=parameter.device)
        mean = _all_reduce(gradient.detach().to_dense().contiguous()).div_(dist.get_world_size())
        parameter.grad = as_sparse(mean, rows_in(gradient)) if kind == _SPARSE else mean


@contextlib.contextmanager
def hiding_gradients(among: Iterable[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    """Yields the parameters that have one. The native step refuses a gradient on one that began frozen."""
    gradients = {p: p.grad for p in among if Tensor.grad.__get__(p) is not None}
    for parameter in gradients:
        parameter.grad = None
    try:
        yield list(gradients)
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient


def _managed(optimizer: torch.optim.Optimizer) -> dict[nn.Parameter, tuple[_native.Engine, int]]:
    """Its parameters that an engine manages. Empty for an engine's own optimizer, or a wrapper of that."""
    inner = [value for value in vars(optimizer).values() if isinstance(value, torch.optim.Optimizer)]
    if is_inside_step() or any(hasattr(one, "shoal_engine") for one in (optimizer, *inner)):
        return {}
    members = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return {parameter: place for parameter in members if (place := _native.place_of(parameter))}


@never_compiled
def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    from shoal.zero import GatheredParameters  # That module imports this package.

    if not (managed := _managed(optimizer)):
        return
    others = [parameter for parameter, (engine, number) in managed.items() if not engine.is_trainable(number)]
    if any(parameter in parameters.tensor_parallel for parameter in others) or any(
        managed[parameter][0].loss_scale != 1 for parameter in others
    ):
        raise InputError(
            f"{type(optimizer).__name__}.step() cannot update an engine's parameters under fp16's loss scale "
            "or tensor parallelism; make them a group of the optimizer that is passed to initialize"
        )
    average_gradients(others)
    gathered = contextlib.ExitStack()
    gathered.enter_context(GatheredParameters(list(managed), modifier_rank=0))
    vars(optimizer).setdefault("shoal_gathered", []).append(gathered)


@never_compiled
def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if _managed(optimizer):
        vars(optimizer)["shoal_gathered"].pop().close()


@functools.cache
def watch_other_optimizers() -> None:
    """From now on, any optimizer of an engine's parameters steps with whole weights and mean gradients."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
