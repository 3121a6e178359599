"""Trains a model with an engine and in plain PyTorch, and compares gradient norms and weights."""

import copy
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from shoal.utils import safe_get_full_fp32_param
from torch import nn

import shoal

STAGES = [0, 1, 2, 3]
CLIPPING = 0.7
WIDTH = 7


def in_turn(names, ways):
    """Parameters for each name in each way, where a way is a tuple that starts with a stage.

    Each name takes one way at stage 3 and one below it, and its neighbour the next. The rest are exhaustive.
    """
    sides = [way for way in ways if way[0] == 3], [way for way in ways if way[0] < 3]
    return [
        pytest.param(name, *way, marks=() if way == side[index % len(side)] else pytest.mark.exhaustive)
        for index, name in enumerate(names)
        for side in sides
        for way in side
    ]


def seeded(key):
    return torch.Generator(torch.get_default_device()).manual_seed(key)


def rows(key, *shape):
    """Random values that depend only on `key`."""
    return torch.randn(*shape or (3, WIDTH), generator=seeded(key))


def shared_folder(name):
    return Path(os.environ["SHARED_FOLDER"], name)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 11), nn.Linear(11, WIDTH, bias=False)

    def forward(self, x):
        return x + self.down(self.up(x).tanh())


class Mlp(nn.Module):
    """Like every model here, it has a `loss`, which calls `run` in place of the model."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.last = nn.Linear(WIDTH, 5)

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.last(x)

    def loss(self, run, key):
        return run(rows(key).to(self.first.weight.dtype)).float().square().mean()


def adamw(model):
    """Its epsilon keeps rounding noise in a gradient that should be 0 from becoming an update."""
    return torch.optim.AdamW(model.parameters(), lr=0.02, eps=1e-4, weight_decay=0.1)


def build(make_model, seed=0):
    torch.manual_seed(seed)
    return make_model()


def config_of(stage, accumulate=1, zero=None, **keys):
    return {
        "train_micro_batch_size_per_gpu": 3,
        "gradient_accumulation_steps": accumulate,
        "gradient_clipping": CLIPPING,
        "zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0, **(zero or {})},
        **keys,
    }


def start(make_model, stage, optimizer=adamw, scheduler=None, **keys):
    """Only rank 0 builds the model that the plain run has."""
    model = build(make_model, dist.get_rank())
    config = config_of(stage, **keys)
    return shoal.initialize(
        model=model, optimizer=optimizer and optimizer(model), lr_scheduler=scheduler, config=config
    )[0]


def key_of(step, micro_batch, rank):
    return 100 * step + 10 * micro_batch + rank


def engine_backward(engine, key):
    engine.backward(engine.module.loss(engine, key))


def train(engine, steps, backward=engine_backward):
    norms = []
    for step in range(engine.global_steps, engine.global_steps + steps):
        for micro_batch in range(engine.gradient_accumulation_steps()):
            backward(engine, key_of(step, micro_batch, dist.get_rank()))
            engine.step()
        norms.append(engine.get_global_grad_norm())
    return norms


def plain_gradients(model, step, accumulate=1):
    """Of the mean loss of all ranks' micro-batches."""
    model.zero_grad()
    ranks = dist.get_world_size()
    for key in (
        key_of(step, micro_batch, rank) for micro_batch in range(accumulate) for rank in range(ranks)
    ):
        (model.loss(model, key) / (accumulate * ranks)).backward()


def train_plainly(model, optimizer, steps, accumulate=1, scheduler=None):
    norms = []
    for step in range(steps):
        optimizer.zero_grad()
        plain_gradients(model, step, accumulate)
        optimized = [parameter for group in optimizer.param_groups for parameter in group["params"]]
        norms.append(nn.utils.clip_grad_norm_(optimized, CLIPPING).item())
        optimizer.step()
        if scheduler:
            scheduler.step()
    return norms


def weights_of(engine):
    return {
        name: safe_get_full_fp32_param(parameter)
        for name, parameter in engine.module.named_parameters()
        if parameter.is_floating_point()
    }


def assert_same_weights(engine, plain, tolerance=2e-5):
    expected = {name: value for name, value in plain.named_parameters() if value.is_floating_point()}
    torch.testing.assert_close(weights_of(engine), expected, rtol=0, atol=tolerance)


def compare(make_model, stage, optimizer=adamw, scheduler=None, backward=engine_backward, steps=3, **keys):
    plain = build(make_model)
    rule = optimizer(plain)
    before = copy.deepcopy(plain.state_dict())
    expected = train_plainly(plain, rule, steps, keys.get("accumulate", 1), scheduler and scheduler(rule))
    assert any(not torch.equal(value, before[name]) for name, value in plain.state_dict().items())
    engine = start(make_model, stage, optimizer, scheduler, **keys)
    assert train(engine, steps, backward) == pytest.approx(expected, rel=1e-4)
    assert_same_weights(engine, plain)
    return engine, plain
