"""Users' optimizers, groups and schedulers, the config's, and precisions."""

import functools

import pytest
import reference_rules
import torch
import torch.distributed as dist
from compare import (
    WIDTH,
    Mlp,
    adamw,
    assert_same_weights,
    build,
    compare,
    config_of,
    plain_gradients,
    rows,
    start,
    train,
    train_plainly,
    weights_of,
)
from model_cases import Awkward, offloaded
from torch import nn, optim

import shoal


class Signs(optim.Optimizer):
    shoal_elementwise = True

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})
        self.softness = 0.1

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight]
                state["count"] = state.get("count", 0) + 1
                state["total"] = state.get("total", 0) + weight.grad
                weight -= group["lr"] * (state["total"] / state["count"] / self.softness).tanh()


RULES = {
    "adam": functools.partial(optim.Adam, eps=1e-4, weight_decay=0.1, betas=(0.8, 0.9)),
    "decoupled": functools.partial(optim.Adam, eps=1e-4, weight_decay=0.1, decoupled_weight_decay=True),
    "amsgrad": functools.partial(optim.AdamW, eps=1e-4, amsgrad=True, betas=(0.8, 0.5)),
    "sgd": functools.partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=0.1),
    "ascent": functools.partial(optim.SGD, momentum=0.9, dampening=0.5, maximize=True),
    "adagrad": functools.partial(optim.Adagrad, eps=1e-4),
    "decaying": functools.partial(optim.Adagrad, lr_decay=0.5, initial_accumulator_value=0.3),
    "rmsprop": functools.partial(optim.RMSprop, eps=1e-3, momentum=0.5, centered=True),
    "nadam": functools.partial(optim.NAdam, eps=1e-4),
    "asgd": functools.partial(optim.ASGD, lambd=0.1),
    "rprop": optim.Rprop,
    "signs": Signs,
}


def in_groups(rule):
    def make(model):
        matrices, vectors = (
            [p for p in model.parameters() if p.dim() == dim and p.is_floating_point()] for dim in (2, 1)
        )
        return rule([{"params": matrices}, {"params": vectors, "lr": 0.03}], lr=0.01)

    return make


def halving(optimizer):
    return optim.lr_scheduler.LambdaLR(optimizer, [lambda step: 0.5**step, lambda step: 1 + step])


@pytest.mark.few_ranks
@pytest.mark.parametrize("name", RULES)
def test_torch_optimizers_with_groups_and_a_scheduler(name):
    compare(Awkward, list(RULES).index(name) % 4, in_groups(RULES[name]), halving, steps=4)


def test_a_rule_of_torch_with_its_state_on_disk():
    stage, zero = offloaded("disk")
    compare(Mlp, stage, in_groups(RULES["amsgrad"]), zero=zero)


def test_a_rule_with_more_states_than_the_swap_buffers_were_made_for():
    stage, zero = offloaded("disk_at_stage_1")
    rule, keys = in_groups(RULES["amsgrad"]), {"bf16": {"enabled": True}}
    assert train(start(Mlp, stage, rule, zero=zero, **keys), 3) == train(start(Mlp, stage, rule, **keys), 3)


def test_a_scheduler_that_changes_betas():
    compare(Mlp, 2, scheduler=lambda optimizer: optim.lr_scheduler.OneCycleLR(optimizer, 0.05, 6), steps=5)


@pytest.mark.parametrize("name", ["adam", "nadam"])
def test_an_optimizer_goes_on_from_its_state(name):
    plain, model = build(Mlp), build(Mlp)
    expected = train_plainly(plain, in_groups(RULES[name])(plain), 4)
    optimizer = in_groups(RULES[name])(model)
    train_plainly(model, optimizer, 2)
    engine = shoal.initialize(model=model, optimizer=optimizer, config=config_of(3))[0]
    engine.global_steps = 2
    assert train(engine, 2) == pytest.approx(expected[2:], rel=1e-4)
    assert_same_weights(engine, plain)


def test_an_optimizer_of_some_parameters_and_one_from_outside():
    class Tempered(Mlp):
        def __init__(self):
            super().__init__()
            self.outside = [nn.Parameter(torch.ones(()))]

        def loss(self, run, key):
            return super().loss(run, key) * self.outside[0]

    engine, plain = compare(
        Tempered, 3, lambda model: optim.SGD([*model.blocks[1].parameters(), *model.outside], 0.1)
    )
    torch.testing.assert_close(
        shoal.utils.safe_get_full_fp32_param(engine.outside[0]), plain.outside[0].detach()
    )


LAMB = {"lr": 0.01, "betas": (0.9, 0.99), "eps": 1e-4, "weight_decay": 0.1, "min_coeff": 0.1, "max_coeff": 2}


@pytest.mark.parametrize(
    ("name", "params", "rule"),
    [
        ("AdamW", {"lr": 0.01, "eps": 1e-4, "weight_decay": 0.2}, optim.AdamW),
        ("Lamb", LAMB, reference_rules.Lamb),
        ("RMSprop", {"lr": 0.001, "eps": 1e-3}, optim.RMSprop),
    ],
)
def test_the_configs_optimizer(name, params, rule):
    plain = build(Mlp)
    expected = train_plainly(plain, rule(plain.parameters(), **params), 3)
    config = config_of(3, optimizer={"type": name, "params": params})
    engine = shoal.initialize(model=build(Mlp), config=config)[0]
    assert train(engine, 3) == pytest.approx(expected, rel=1e-4)
    assert_same_weights(engine, plain)


class Mixed(Mlp):
    def __init__(self):
        super().__init__()
        self.table, self.lm_head = nn.Embedding(3, WIDTH), nn.Linear(5, 5, bias=False)
        self.patch_embed, self.convolution = nn.Linear(WIDTH, WIDTH), nn.Conv2d(1, 2, (3, 2))
        self.blocks[0].requires_grad_(False)

    def forward(self, x):
        x = self.patch_embed(x + self.table(torch.arange(3)))
        return self.lm_head(super().forward(x)) + self.convolution(x[None]).sin().mean()


@pytest.mark.few_ranks
def test_muon_needs_no_flags_on_parameters():
    plain = build(Mixed)
    named = {name: p for name, p in plain.named_parameters() if p.requires_grad}
    hidden = [
        name
        for name, p in named.items()
        if p.dim() > 1 and not name.startswith(("table", "lm_head", "patch"))
    ]
    matrices = [nn.Parameter(named[name].detach().flatten(1)) for name in hidden]
    muon = reference_rules.Muon(
        [{"params": [p], "block_rows": len(p)} for p in matrices],
        lr=0.02,
        momentum=0.9,
        weight_decay=0.1,
        transposed=False,
    )
    adam = optim.AdamW([p for name, p in named.items() if name not in hidden], 0.003, (0.9, 0.95), 1e-4, 0.1)
    for step in range(2):
        plain_gradients(plain, step)
        nn.utils.clip_grad_norm_(plain.parameters(), 0.7)
        for name, matrix in zip(hidden, matrices, strict=True):
            matrix.grad = named[name].grad.flatten(1)
        muon.step()
        adam.step()

    params = {"muon_lr": 0.02, "adam_lr": 0.003, "momentum": 0.9, "eps": 1e-4, "weight_decay": 0.1}
    config = config_of(3, optimizer={"type": "Muon", "params": params})
    with shoal.zero.Init(config_dict_or_path=config):
        model = build(Mixed)
    engine = shoal.initialize(model=model, config=config)[0]
    train(engine, 2)
    assert engine.get_lr() == [0.02, 0.003]
    assert_same_weights(engine, plain, 1e-4)


def test_the_trainers_way_of_accumulating():
    plain = build(Mlp)
    expected = train_plainly(plain, adamw(plain), 2, accumulate=2)
    engine = start(Mlp, 1, accumulate=3)  # An epoch's last step may be short.
    for step in range(2):
        with engine.no_sync():
            engine.backward(engine.loss(engine, 100 * step + dist.get_rank()) / 2, scale_wrt_gas=False)
        engine.set_gradient_accumulation_boundary(step == 0)  # Even a late word gives the right sum.
        engine.backward(engine.loss(engine, 100 * step + 10 + dist.get_rank()) / 2, scale_wrt_gas=False)
        engine.set_gradient_accumulation_boundary(True)
        engine.step()
        assert engine.get_global_grad_norm() == pytest.approx(expected[step], rel=1e-4)
    assert_same_weights(engine, plain)


def test_assigned_counters_count_on_through_a_new_group_and_outlast_the_engine():
    engine = start(Mlp, 1, lambda model: adamw(model.blocks), accumulate=2)
    engine.global_steps, engine.global_samples, engine.skipped_steps, engine.micro_steps = 10, 100, 4, 21
    assert engine.is_gradient_accumulation_boundary()
    engine.optimizer.add_param_group({"params": list(engine.last.parameters())})
    for key in range(3):
        engine.backward(engine.loss(engine, key))
        engine.step()
    engine.destroy()
    counters = engine.global_steps, engine.global_samples, engine.skipped_steps, engine.micro_steps
    assert counters == (12, 100 + 2 * 6 * dist.get_world_size(), 4, 24)


@pytest.mark.parametrize("set_to_none", [True, False])
def test_the_engines_zero_grad_reaches_a_parameter_outside_the_model(set_to_none):
    temperature = nn.Parameter(torch.ones(()))
    engine = start(Mlp, 2, lambda model: optim.SGD([*model.parameters(), temperature], 0.1))
    engine.backward(engine.loss(engine, 0) * temperature)
    assert temperature.grad.item() > 0
    engine.zero_grad(set_to_none)
    for parameter in (temperature, engine.last.weight):
        assert parameter.grad is None if set_to_none else not parameter.grad.any()


@pytest.mark.parametrize("stage", [0, 3])
def test_zero_grad_discards_only_outside_accumulation(stage):
    def backward(engine, key):
        if key % 100 < 10:
            engine.backward(engine.loss(engine, key + 1))
        engine.optimizer.zero_grad()
        engine.backward(engine.loss(engine, key))

    compare(Mlp, stage, backward=backward, accumulate=2)


def sgd(model):
    return optim.SGD(model.parameters(), 0.1)


def assert_close_change(engine, plain, tolerance):
    before, after, got = (
        torch.cat([value.flatten() for value in values])
        for values in (build(Mlp).parameters(), plain.parameters(), weights_of(engine).values())
    )
    assert 0 < (got - after).norm() < tolerance * (after - before).norm()


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize(
    ("keys", "dtype", "tolerance"),
    [
        ({"bf16": {"enabled": True}}, torch.bfloat16, 2**-5),
        ({"fp16": {"enabled": True, "initial_scale_power": 8}}, torch.float16, 2**-8),
        ({"torch_autocast": {"enabled": True, "dtype": "torch.bfloat16"}}, torch.bfloat16, 2**-5),
        ({"torch_autocast": {"enabled": True, "dtype": "float16"}}, torch.float16, 2**-8),
    ],
)
def test_precisions(keys, dtype, tolerance, stage):
    plain = build(Mlp)
    expected = train_plainly(plain, sgd(plain), 3, accumulate=2)
    engine = start(Mlp, stage, sgd, accumulate=2, **keys)
    assert train(engine, 3) == pytest.approx(expected, rel=tolerance)
    assert_close_change(engine, plain, tolerance)
    assert engine.first.weight.dtype == (torch.float32 if "torch_autocast" in keys else dtype)
    assert engine(rows(0).to(engine.first.weight.dtype)).dtype == dtype


def test_an_overflow_on_one_rank_skips_the_step_everywhere():
    engine = start(
        Mlp,
        2,
        scheduler=lambda optimizer: optim.lr_scheduler.StepLR(optimizer, 1),
        fp16={"enabled": True, "initial_scale_power": 4, "hysteresis": 1},
    )
    before = weights_of(engine)
    engine.backward(engine.loss(engine, 0) * (1e9 if dist.get_rank() == 0 else 1))
    engine.step()
    assert (engine.skipped_steps, engine.was_step_applied(), engine.optimizer.overflow) == (1, False, True)
    assert (engine.optimizer.loss_scale, engine.get_lr()) == (8, [0.02])
    torch.testing.assert_close(weights_of(engine), before, rtol=0, atol=0)
    engine.loss(engine, 0).backward()
    with pytest.raises(ValueError, match=r"engine\.scale"):
        engine.step()
