"""What a script does to an optimizer gives what it gives in a plain loop, and so does any optimizer.

Each script is written once for both loops. What it returns is compared, and so are the weights.
"""

import copy
import functools
import gc
import io
import pickle
import warnings
import weakref
from collections import defaultdict

import pytest
import torch
import torch.distributed as dist
from compare import CLIPPING, STAGES, WIDTH, Mlp, build, config_of, key_of, rows, shared_folder, weights_of
from model_cases import offloaded
from models import Llama
from torch import nn, optim
from torch.optim.optimizer import register_optimizer_step_post_hook

import shoal

RANKS = range(dist.get_world_size())
ADAMW = functools.partial(optim.AdamW, lr=0.02, eps=1e-2, weight_decay=0.1)
SGD = functools.partial(optim.SGD, lr=0.05, momentum=0.8, weight_decay=0.1)
NADAM = functools.partial(optim.NAdam, lr=0.02, eps=1e-2)


class Model(Mlp):
    def __init__(self):
        super().__init__()
        self.unused = nn.Linear(2, 2, bias=False)

    def forward(self, x):
        return super().forward(x.to(self.first.weight.dtype)).float().square().mean()


def everything(model):
    return model.parameters()


def two_groups(model):
    return [
        {"params": model.blocks.parameters()},
        {"params": [*model.first.parameters(), *model.last.parameters()], "lr": 0.01},
    ]


def only_blocks(model):
    return model.blocks.parameters()


def frozen_but_blocks(model):
    model.requires_grad_(False)
    return model.blocks.requires_grad_().parameters()


def matrices(model):
    return [parameter for parameter in model.parameters() if parameter.dim() == 2]


class Loop:
    def __init__(self, model, rule, groups):
        self.model, self.steps = model, 0
        self.optimizer = self.own = rule(groups(model))

    @property
    def weight(self):
        return self.model.blocks[1].up.weight

    def train(self, steps=2):
        for _ in range(steps):
            self.backward()
            self.step()


class PlainLoop(Loop):
    """One process does all ranks' work. In 16 bits, each pass runs on a rounded copy of fp32 weights.

    As in DeepSpeed, only what the optimizer trains has an fp32 master. The other weights are kept in 16 bits.
    """

    def __init__(self, make_model, rule, groups, dtype, clipping):
        super().__init__(build(make_model), rule, groups)
        self.dtype, self.clipping = dtype, clipping
        for parameter in set(self.model.parameters()) - self.trained():
            parameter.data = parameter.data.to(dtype)

    def trained(self):
        return {p for group in self.own.param_groups for p in group["params"] if p.requires_grad}

    def backward(self, scale=lambda loss: loss, same_rows=False):
        for parameter in self.trained():
            parameter.data = parameter.data.float()
        self.steps += not same_rows
        total = 0
        for rank in RANKS:
            rounded = {name: self.rounded(p) for name, p in self.model.named_parameters()}
            loss = torch.func.functional_call(self.model, rounded, rows(key_of(self.steps, 0, rank)))
            scale(loss).backward()
            total += loss.detach() / len(RANKS)
        return total

    def rounded(self, parameter):
        """Ranks average their gradients after backward. Dividing the loss by 3 would round differently."""
        values = parameter.clone()
        if values.requires_grad:
            values.register_hook(lambda gradient: gradient / len(RANKS))
        return values.to(self.dtype)

    def clip(self):
        if self.clipping:
            nn.utils.clip_grad_norm_(
                [p for group in self.own.param_groups for p in group["params"]], self.clipping
            )

    def step(self):
        self.clip()
        self.own.step()
        self.model.zero_grad()

    def step_but_keep_other_gradients(self):
        self.clip()
        self.own.step()
        self.own.zero_grad()

    def mean(self, loss):
        return loss


class EngineLoop(Loop):
    def __init__(self, make_model, rule, groups, config, through="own", scheduler=None):
        super().__init__(build(make_model, dist.get_rank()), rule, groups)
        self.engine, returned, _, _ = shoal.initialize(
            model=self.model,
            optimizer=self.own,
            lr_scheduler=scheduler and scheduler(self.own),
            config=config,
        )
        self.optimizer = returned if through == "returned" else self.own
        self.step = self.step_but_keep_other_gradients = self.engine.step

    def backward(self, scale=lambda loss: loss, same_rows=False):
        self.steps += not same_rows
        loss = self.engine(rows(key_of(self.steps, 0, dist.get_rank())))
        self.engine.backward(scale(loss))
        return loss.detach()

    def clip(self):
        """The engine does it in the step."""

    def mean(self, loss):
        dist.all_reduce(loss := loss.clone())
        return loss / len(RANKS)


SCRIPTS = {}


def script(rule=ADAMW, groups=everything, clipping=CLIPPING):
    def register(function):
        SCRIPTS[function.__name__] = function, rule, groups, clipping
        return function

    return register


def copies(entry):
    return {key: torch.as_tensor(value).clone() for key, value in entry.items()}


@script()
def step_of_the_optimizer(loop):
    for _ in range(3):
        loop.optimizer.zero_grad()
        loop.backward()
        loop.clip()
        loop.optimizer.step()
    loop.optimizer.zero_grad()


@script(SGD)
def step_with_a_closure(loop):
    def closure():
        loop.optimizer.zero_grad()
        loss = loop.backward()
        loop.clip()
        return loss

    with torch.no_grad():
        losses = [loop.mean(loop.optimizer.step(closure)), loop.mean(loop.optimizer.step(closure=closure))]
    loop.optimizer.zero_grad()
    return losses


@script()
def read_the_state(loop):
    before = len(loop.optimizer.state)
    loop.train()
    state = loop.optimizer.state
    return before, len(state), loop.model.unused.weight in state, copies(state[loop.weight])


@script(NADAM)
def edit_the_state(loop):
    loop.train()
    state, first = loop.optimizer.state, loop.model.first
    held = state[loop.weight]
    held["exp_avg"][2:].mul_(-3)
    state[first.weight]["exp_avg_sq"] = torch.ones(WIDTH, WIDTH)
    state[first.bias]["step"].fill_(20)
    loop.train(1)
    held["exp_avg"].data.zero_()
    held["note"] = 3
    loop.train(1)
    return copies(held)


@script()
def edit_all_state_in_a_loop(loop):
    loop.train()
    for entry in loop.optimizer.state.values():
        entry["exp_avg"].neg_()
        entry["exp_avg_sq"] = entry["exp_avg_sq"] * 4
        entry["step"] += 5
    return copies(loop.optimizer.state[loop.weight])


@script(functools.partial(SGD, dampening=0.5))
def reset_the_state(loop):
    loop.train()
    loop.optimizer.state.clear()
    loop.train(1)
    loop.optimizer.state = defaultdict(dict)
    loop.train(1)
    loop.optimizer.state[loop.weight]["momentum_buffer"] = None
    del loop.optimizer.state[loop.model.first.weight]
    loop.optimizer.state[loop.model.last.weight] = {}


@script()
def put_state_aside_for_a_while(loop):
    loop.train()
    kept = loop.optimizer.state.pop(loop.weight)
    loop.train(1)
    loop.optimizer.state[loop.weight] = kept


@script(NADAM, two_groups)
def go_back_to_a_saved_state(loop):
    loop.train()
    torch.save(loop.optimizer.state_dict(), file := io.BytesIO())
    loop.optimizer.param_groups[1]["lr"] = 0.1
    loop.train()
    loop.optimizer.load_state_dict(torch.load(io.BytesIO(file.getvalue())))


@script(groups=two_groups)
def exchange_state_with_plain_torch(loop):
    other = PlainLoop(Model, ADAMW, two_groups, torch.float32, 0)
    other.train(3)
    loop.train(1)
    loop.optimizer.load_state_dict(copy.deepcopy(other.own.state_dict()))
    loaded = loop.optimizer.state[loop.weight]["exp_avg_sq"]
    assert torch.equal(loaded, other.own.state[other.weight]["exp_avg_sq"])  # Not rounded to 16 bits.
    loop.train(1)
    saved = loop.own.state_dict()
    assert saved["param_groups"] == other.own.state_dict()["param_groups"]
    return copy.deepcopy(saved["state"])


@script(groups=only_blocks)
def add_a_group(loop):
    loop.train()
    loop.optimizer.add_param_group({"params": loop.model.last.parameters(), "lr": 0.05})


@script(SGD, frozen_but_blocks)
def unfreeze_and_add_a_group(loop):
    loop.model.first.requires_grad_()  # Its gradients so far must not count.
    loop.train()
    loop.model.blocks[0].requires_grad_(False)
    loop.optimizer.defaults["momentum"] = 0.3
    loop.optimizer.add_param_group({"params": loop.model.first.parameters()})
    loop.train()
    loop.model.blocks[0].requires_grad_(True)


@script(NADAM, lambda model: model.first.requires_grad_(False) and model.parameters())
def unfreeze_what_is_in_a_group(loop):
    loop.train()
    loop.model.first.requires_grad_(True)


@script(groups=two_groups)
def reorder_groups_and_move_parameters(loop):
    loop.train(1)
    loop.optimizer.param_groups = loop.optimizer.param_groups[::-1]
    loop.train(1)
    first, second = loop.optimizer.param_groups
    second["params"].reverse()
    first["params"].append(second["params"].pop())
    first["betas"], second["weight_decay"] = (0.5, 0.6), 1


@script(groups=two_groups)
def take_parameters_out_for_a_while(loop):
    loop.train(1)
    group = loop.optimizer.param_groups.pop()
    loop.train(1)
    loop.optimizer.param_groups.append(group)


@script(functools.partial(SGD, momentum=0), two_groups)
def switch_settings_on(loop):
    loop.train(1)
    loop.optimizer.param_groups[0]["momentum"] = 0.9
    loop.train()
    loop.optimizer.param_groups[0]["maximize"] = True


@script(NADAM)
def step_hooks(loop):
    calls = []

    def before(optimizer, arguments, options):
        calls.append(1)
        optimizer.param_groups[0]["lr"] *= 0.5

    with (
        loop.optimizer.register_step_pre_hook(before),
        loop.optimizer.register_step_post_hook(lambda *_: calls.append(2)),
        register_optimizer_step_post_hook(lambda *_: calls.append(3)),
    ):
        loop.train()
    return calls


@script()
def schedulers_made_late_and_stepped_by_hand(loop):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        cycle = optim.lr_scheduler.OneCycleLR(loop.optimizer, 0.05, 8)
        for _ in range(3):
            loop.train(1)
            cycle.step()
    return cycle.get_last_lr()


@script(functools.partial(ADAMW, fused=True))
def grad_scaler(loop):
    scaler = torch.amp.GradScaler(loop.weight.device.type, init_scale=64, growth_interval=2)
    scales = []
    for factor in (1, float("inf"), 1, 1):
        loop.backward(lambda loss, factor=factor: scaler.scale(loss * factor))
        scaler.unscale_(loop.optimizer)
        loop.clip()
        scaler.step(loop.optimizer)
        scaler.update()
        loop.optimizer.zero_grad()
        scales.append(scaler.get_scale())
    return scales


@script(groups=only_blocks)
def a_second_optimizer(loop):
    second = SGD([*loop.model.first.parameters(), *loop.model.last.parameters()])
    for step in range(3):
        loop.backward()
        gradient = loop.model.last.weight.grad.float().clone()
        loop.step_but_keep_other_gradients()
        if step > 0:
            second.step()
            second.zero_grad()
    return gradient


def assert_same_change(engine, plain, make_model, tolerance):
    """In each tensor, the weights differ by a small share of what the training has changed."""
    got = weights_of(engine)
    have_masters = {parameter for group in plain.own.param_groups for parameter in group["params"]}
    for (name, after), before in zip(
        plain.model.named_parameters(), build(make_model).parameters(), strict=True
    ):
        allowed = tolerance * (after - before).norm()
        if after not in have_masters:
            allowed += torch.finfo(engine.module.first.weight.dtype).eps * after.norm()
        assert (got[name] - after).norm() <= allowed, name


def check(
    function, rule, groups, clipping, stage, dtype, through="own", make_model=Model, zero=None, noise=1e-4
):
    config = config_of(
        stage, zero=zero, gradient_clipping=clipping, bf16={"enabled": dtype == torch.bfloat16}
    )
    loops = (
        EngineLoop(make_model, rule, groups, config, through),
        PlainLoop(make_model, rule, groups, dtype, clipping),
    )
    got, expected = (function(loop) for loop in loops)
    # bf16 has 8 bits, and a master that differs in its last bit can tip a weight's rounding.
    tolerance = noise if dtype == torch.float32 else 2**-5
    torch.testing.assert_close(got, expected, rtol=tolerance, atol=tolerance / 100)
    if function is not line_search:
        for loop in loops:
            loop.train()  # So that what the script did to the optimizer shows.
    assert_same_change(loops[0].engine, loops[1], make_model, tolerance)


def at_every_stage(names):
    """Each name meets every stage, and both precisions through both objects. Neighbours differ in how.

    By default it meets stage 3 and one other.
    """
    ways = [(dtype, through) for through in ("own", "returned") for dtype in (torch.float32, torch.bfloat16)]
    cases = [
        pytest.param(
            name, stage, *ways[(stage + i) % 4], marks=() if stage in (i % 3, 3) else pytest.mark.exhaustive
        )
        for i, name in enumerate(names)
        for stage in STAGES
    ]
    return pytest.mark.parametrize(("name", "stage", "dtype", "through"), cases, ids=str)


@at_every_stage(SCRIPTS)
def test_a_script_gives_what_a_plain_loop_does(name, stage, dtype, through):
    check(*SCRIPTS[name], stage, dtype, through)


@pytest.mark.few_ranks
@pytest.mark.parametrize("offload", ["disk", "super_offload"])
@pytest.mark.parametrize(
    "name", ["put_state_aside_for_a_while", "edit_all_state_in_a_loop", "unfreeze_and_add_a_group"]
)
def test_scripts_with_offload(name, offload):
    stage, zero = offloaded(offload)
    check(*SCRIPTS[name], stage, torch.float32, "returned", zero=zero)


# Optimizers that need whole tensors


class Coupled(optim.Optimizer):
    """It uses shapes, a norm of all gradients, a count of its own, and what its constructor noted."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.05, "count": 0})
        self.is_matrix = {p: p.dim() == 2 for group in self.param_groups for p in group["params"]}

    @torch.no_grad()
    def step(self):
        used = [(group, p) for group in self.param_groups for p in group["params"] if p.grad is not None]
        norm = sum(p.grad.square().sum() for _, p in used).sqrt()
        self.param_groups[0]["count"] += 1
        for group, p in used:
            history = self.state[p].setdefault("history", [])
            history[:] = [*history[-1:], p.grad - p.grad.mean(0) if self.is_matrix.get(p) else p.grad.clone()]
            p.data = p.data - group["lr"] * sum(history) / (norm + self.param_groups[0]["count"])


class Lookahead(optim.Optimizer):
    """It steps another optimizer, whose groups it shares."""

    def __init__(self, params):
        self.inner = ADAMW(params)
        super().__init__(self.inner.param_groups, {})

    @torch.no_grad()
    def step(self, closure=None):
        members = [p for group in self.param_groups for p in group["params"] if p.grad is not None]
        before = [p.clone() for p in members]
        self.inner.step()
        for p, old in zip(members, before, strict=True):
            p.lerp_(old, 0.25)


class Table(Model):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, WIDTH, sparse=True)

    def forward(self, x):
        """The last row that it looks up gets a gradient of 0."""
        found = self.table((x[:, 0] * 100).long() % 9)
        return super().forward(x + found * torch.tensor([[1], [1], [0]]))


WHOLE = {
    # Its Newton-Schulz iteration runs in bf16.
    "muon": {"rule": functools.partial(optim.Muon, lr=0.02), "groups": matrices, "noise": 2**-5},
    "adafactor": {"rule": functools.partial(optim.Adafactor, lr=0.05), "groups": two_groups},
    "coupled": {"rule": Coupled, "groups": two_groups},
    "lookahead": {"rule": Lookahead, "groups": everything},
}


def on_a_schedule(loop):
    scheduler = optim.lr_scheduler.ExponentialLR(loop.optimizer, 0.7)
    for _ in range(2):
        loop.train(1)
        scheduler.step()


@at_every_stage(WHOLE)
def test_an_optimizer_that_needs_whole_tensors(name, stage, dtype, through):
    check(on_a_schedule, **WHOLE[name], clipping=0.2, stage=stage, dtype=dtype, through=through)


@pytest.mark.few_ranks
@pytest.mark.parametrize("stage", [0, 3])
def test_sparse_adam(stage):
    rule, table = (
        functools.partial(optim.SparseAdam, lr=0.05, eps=1e-3),
        lambda model: model.table.parameters(),
    )
    check(lambda loop: loop.train(4), rule, table, 0, stage, torch.float32, make_model=Table)

    def as_a_second_optimizer(loop):
        second = rule(table(loop.model))
        for _ in range(4):
            loop.backward()
            second.step()
            second.zero_grad()
            loop.step()

    check(as_a_second_optimizer, ADAMW, only_blocks, CLIPPING, stage, torch.float32, make_model=Table)


def line_search(loop):
    def closure():
        loop.optimizer.zero_grad()
        return loop.backward(same_rows=True)

    return [loop.optimizer.step(closure) for _ in range(2)]


LBFGS = functools.partial(optim.LBFGS, max_iter=3, line_search_fn="strong_wolfe")


@pytest.mark.few_ranks
@pytest.mark.parametrize("stage", [0, 3])
def test_lbfgs(stage):
    check(line_search, LBFGS, everything, 0, stage, torch.float32, "returned", noise=1e-3)
    with pytest.raises(ValueError, match=r"optimizer\.step\(closure\)"):
        EngineLoop(Model, LBFGS, everything, config_of(stage)).train(1)


@pytest.mark.parametrize(
    "name", ["step_with_a_closure", "step_hooks", "go_back_to_a_saved_state", "add_a_group", "grad_scaler"]
)
def test_scripts_with_whole_tensors(name):
    function, _, groups, clipping = SCRIPTS[name]
    check(function, WHOLE["adafactor"]["rule"], groups, clipping, 2, torch.bfloat16)


class Slowing(optim.AdamW):
    def step(self, closure=None):
        self.param_groups[0]["lr"] *= 0.5
        return super().step(closure)


def slowed_by_a_patch(parameters):
    optimizer = ADAMW(parameters)
    step = optimizer.step
    optimizer.step = lambda closure=None: optimizer.param_groups[0].update(lr=0.01) or step(closure)
    return optimizer


@pytest.mark.parametrize("rule", [functools.partial(Slowing, lr=0.02, eps=1e-2), slowed_by_a_patch])
def test_a_step_that_the_script_has_extended(rule):
    check(step_with_a_closure, rule, everything, CLIPPING, 3, torch.float32)


class Passing(optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner = inner

    def step(self):
        self.inner.step()


@pytest.mark.parametrize(
    "other", [lambda loop: Passing(loop.optimizer), lambda loop: SGD(everything(loop.model))]
)
def test_another_optimizer_over_the_same_parameters(other):
    def steps(loop):
        optimizer = other(loop)
        for _ in range(2):
            loop.backward()
            optimizer.step()
            optimizer.zero_grad()

    check(steps, ADAMW, everything, 0, 3, torch.float32)


def test_a_new_module_joins_an_optimizer_that_starts_with_state():
    def replace_the_head(loop):
        before = copies(loop.optimizer.state[loop.weight])
        loop.train(1)
        loop.model.last = build(Model, 5).last
        loop.optimizer.add_param_group({"params": loop.model.last.parameters()})
        return before

    rule = functools.partial(optim.Adagrad, lr=0.05, initial_accumulator_value=0.3)
    check(replace_the_head, rule, only_blocks, CLIPPING, 3, torch.float32)


@pytest.mark.parametrize("rule", [optim.Adafactor, ADAMW])
def test_state_is_whole_under_tensor_parallelism(rule):
    plain, model = build(Llama), build(Llama)
    expected, optimizer = rule(plain.parameters()), rule(model.parameters())
    size = 2 if len(RANKS) == 2 else 1
    config = config_of(1, gradient_clipping=0, tensor_parallel={"autotp_size": size})
    engine = shoal.initialize(model=model, optimizer=optimizer, config=config)[0]
    for key in range(2):
        engine.backward(model.loss(engine, key))
        engine.step()
        optimizer.load_state_dict(optimizer.state_dict())
        expected.zero_grad()
        plain.loss(plain, key).backward()
        expected.step()
    states = [one.state_dict()["state"] for one in (optimizer, expected)]
    torch.testing.assert_close(*states, rtol=1e-3, atol=1e-5)
    if size > 1:
        optimizer.param_groups[0]["params"].pop()
        with pytest.raises(ValueError, match="tensor parallelism cannot follow"):
            engine.step()


def halving(optimizer):
    return optim.lr_scheduler.StepLR(optimizer, 1, 0.5)


@pytest.mark.few_ranks
@pytest.mark.parametrize(
    ("name", "first", "second"), [("muon", 0, 3), ("coupled", 2, 0), ("adafactor", 3, 1)]
)
def test_whole_state_resumes_exactly(name, first, second):
    saved, resumed = (
        EngineLoop(
            Model,
            WHOLE[name]["rule"],
            WHOLE[name]["groups"],
            config_of(stage, gradient_clipping=0, bf16={"enabled": True}),
            scheduler=halving,
        )
        for stage in (first, second)
    )
    saved.train()
    saved.engine.save_checkpoint(folder := shared_folder(f"whole-{name}"))
    resumed.engine.load_checkpoint(folder)
    resumed.steps = saved.steps
    for loop in (saved, resumed):
        loop.train()
    torch.testing.assert_close(weights_of(resumed.engine), weights_of(saved.engine))


def test_an_overflow_leaves_whole_weights_and_state_alone():
    config = config_of(1, fp16={"enabled": True, "initial_scale_power": 4, "hysteresis": 1})
    loop = EngineLoop(Model, Coupled, everything, config)
    before = weights_of(loop.engine)
    loop.backward(lambda loss: loss * (1e9 if dist.get_rank() == 0 else 1))
    loop.step()
    assert (loop.engine.skipped_steps, loop.engine.optimizer.loss_scale, len(loop.own.state)) == (1, 8, 0)
    torch.testing.assert_close(weights_of(loop.engine), before, rtol=0, atol=0)


# What has no twin in a plain loop


def both_loops(stage, rule=ADAMW, groups=everything, **keys):
    loops = (
        EngineLoop(Model, rule, groups, config_of(stage, **keys)),
        PlainLoop(Model, rule, groups, torch.float32, CLIPPING),
    )
    for loop in loops:
        loop.train()
    return loops


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))])
def test_a_copy_of_either_optimizer_is_a_plain_one(duplicate):
    loop, plain = both_loops(2)
    for optimizer in (loop.own, loop.engine.optimizer):
        twin = duplicate(optimizer)
        assert type(twin) is optim.AdamW
        torch.testing.assert_close(twin.state_dict()["state"], plain.own.state_dict()["state"])
        twin.step()


def test_a_new_group_keeps_the_loss_scale_and_resumes():
    keys = {"fp16": {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 1}}
    (loop, plain), resumed = (
        both_loops(3, SGD, only_blocks, **keys),
        EngineLoop(Model, SGD, only_blocks, config_of(1, **keys)),
    )
    scale = loop.engine.optimizer.loss_scale
    for one in (loop, plain, resumed):
        one.optimizer.add_param_group({"params": one.model.last.parameters()})
    loop.train(1)
    assert loop.engine.optimizer.loss_scale == 2 * scale > 32
    loop.engine.save_checkpoint(folder := shared_folder("new-group"))
    resumed.engine.load_checkpoint(folder)
    resumed.steps = loop.steps
    resumed.train(1)
    plain.train(2)
    assert_same_change(resumed.engine, plain, Model, 2**-6)


def test_checkpoints_and_safe_helpers_see_edits_of_the_state():
    loop, _ = both_loops(2)
    loop.own.state[loop.weight]["exp_avg"].fill_(2)
    assert shoal.utils.safe_get_full_optimizer_state(loop.weight, "exp_avg").eq(2).all()
    loop.own.state[loop.weight]["exp_avg"].fill_(3)
    loop.engine.save_checkpoint(folder := shared_folder("edited-state"))
    loop.own.state[loop.weight]["exp_avg"].fill_(4)
    loop.engine.load_checkpoint(folder)
    assert loop.own.state[loop.weight]["exp_avg"].eq(3).all()


def test_an_optimizer_takes_its_state_to_the_next_engine_and_is_plain_after_the_last():
    loop, plain = both_loops(3, NADAM)
    loop.engine = shoal.initialize(model=loop.model, optimizer=loop.own, config=config_of(1))[0]
    loop.step = loop.engine.step
    for one in (loop, plain):
        one.train()
    assert_same_change(loop.engine, plain, Model, 1e-4)
    loop.engine.destroy()
    loop.model(rows(0)).backward()
    loop.own.step()
    assert loop.own.state[loop.weight]["step"] == 1


def test_the_optimizers_step_leaves_the_scheduler_to_the_engine():
    loop = EngineLoop(Model, ADAMW, everything, config_of(2), "returned", halving)
    loop.backward()
    loop.optimizer.step()
    assert (loop.engine.get_lr(), loop.engine.was_step_applied()) == ([0.02], True)


@pytest.mark.parametrize("order", [1, -1])
def test_a_loop_may_call_both_steps(order):
    fp16 = {"enabled": True, "initial_scale_power": 4, "loss_scale_window": 2}
    once, twice = (EngineLoop(Model, ADAMW, everything, config_of(2, fp16=fp16)) for _ in range(2))
    twice.step = lambda: [step() for step in [twice.own.step, twice.engine.step][::order]]
    results = []
    for loop in (once, twice):
        loop.train(3)
        engine = loop.engine
        counts = engine.global_steps, engine.skipped_steps, engine.optimizer.loss_scale
        results.append((weights_of(engine), engine.get_global_grad_norm(), counts))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("rule", [optim.SparseAdam, optim.SGD])
def test_a_dropped_engine_is_freed(rule):
    loop = EngineLoop(Table, rule, lambda model: model.table.parameters(), config_of(2))
    loop.train(1)
    native = weakref.ref(loop.engine._native)
    del loop
    gc.collect()
    assert native() is None


def test_what_cannot_work_names_the_way_to_do_it(monkeypatch):
    loop, _ = both_loops(1, groups=only_blocks, fp16={"enabled": True, "initial_scale_power": 4})
    loop.backward()
    with pytest.raises(ValueError, match=r"call optimizer\.step\(\)"):
        optim.AdamW.step(loop.own)
    with pytest.raises(ValueError, match="make them a group"):
        SGD(loop.model.last.parameters()).step()
    old = loop.own.state[loop.weight]["exp_avg"]
    loop.step()
    old.zero_()
    with pytest.raises(ValueError, match=r"exp_avg of blocks\.1\.up\.weight.*anew"):
        loop.train(1)
    if len(RANKS) == 1:
        return
    with pytest.raises(ValueError, match="Each rank must load its own"):
        loop.own.load_state_dict(loop.engine.optimizer.state_dict() | {"rank": (dist.get_rank() + 1) % 2})
    monkeypatch.setattr("shoal._world.PATIENCE_SECONDS", 0)
    if dist.get_rank() == 0:
        assert loop.own.state[loop.weight]["step"] == 3
        with pytest.raises(ValueError, match=r"state_dict\(\).*on every rank"):
            loop.own.state_dict()
    dist.barrier()
