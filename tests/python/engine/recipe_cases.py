"""Training recipes that scripts write by hand give what they give in a plain loop; see idiom_cases.py."""

import copy
import io
import warnings

import pytest
import torch
import torch.distributed as dist
from compare import STAGES, WIDTH, build, config_of, in_turn, key_of, rows, weights_of
from idiom_cases import RANKS, Model, check, gradients_of, sgd
from torch import nn
from torch.utils.checkpoint import checkpoint

import shoal

RECIPES = {}


def recipe(function):
    RECIPES[function.__name__] = function
    return function


def rounded(loop, values):
    return values.to(loop.dtype).float()


def used(loop):
    return [parameter for name, parameter in loop.model.named_parameters() if "rare" not in name]


def take_gradients(loop):
    gradients = {parameter: parameter.grad.clone() for parameter in used(loop)}
    loop.optimizer.zero_grad()
    return gradients


@recipe
def evaluate_with_a_moving_average(loop):
    weight = loop.model.weight
    loop.whole_step()
    loop.average = torch.lerp(
        getattr(loop, "average", 0 * weight.data.float()), rounded(loop, weight.data), 0.5
    )
    backup = weight.detach().clone()
    with torch.no_grad():
        weight.copy_(loop.average)
        loss = loop.run(rows(5))
        weight.copy_(backup)
    return loss


@recipe
def distill_from_a_copy_of_the_model(loop):
    teacher = copy.deepcopy(loop.model).to(loop.dtype).requires_grad_(False)
    loop.whole_step()
    loop.step_on(lambda x, rank: (loop.run(x) - 2 * teacher(x)).square(), plainly=True)


@recipe
def sharpness_aware_step(loop):
    loop.both_backwards()
    norm = torch.stack([gradient.norm() for gradient in gradients_of(loop)]).norm()
    backups = {parameter: parameter.data.clone() for parameter in used(loop)}
    with torch.no_grad():
        for parameter in backups:
            parameter.copy_(rounded(loop, parameter) + parameter.grad * 0.05 / norm)
    loop.optimizer.zero_grad()
    loop.backward(1)
    for parameter, backup in backups.items():
        parameter.data = backup
    loop.step()


@recipe
def project_conflicting_gradients(loop):
    loop.both_backwards()
    first = take_gradients(loop)
    loop.backward(2)
    share = sum((p.grad * g).sum() for p, g in first.items()) / sum(g.square().sum() for g in first.values())
    for parameter, gradient in first.items():
        parameter.grad.add_(gradient, alpha=1 - share.item())
    loop.step()


@recipe
def put_gradients_aside_and_go_on_accumulating(loop):
    loop.backward(0)
    kept = take_gradients(loop)
    loop.backward(3)
    flat = nn.utils.parameters_to_vector(kept.values()) * 2
    for parameter, part in zip(kept, flat.split([g.numel() for g in kept.values()]), strict=True):
        parameter.grad = part.view_as(parameter)
    loop.step()
    loop.backward(1, plainly=True)
    loop.step()


@recipe
def clip_relative_to_the_weights(loop):
    loop.both_backwards()
    for parameter in used(loop):
        limit, norm = rounded(loop, parameter.detach()).norm() / 50, parameter.grad.detach().norm()
        clipped = torch.where(norm < limit, parameter.grad, parameter.grad * limit / norm)
        parameter.grad.detach().copy_(clipped)
    loop.step()


@recipe
def centralize_and_decay_by_hand(loop):
    loop.both_backwards()
    for parameter in used(loop):
        parameter.grad.data.sub_(parameter.grad.data.mean(-1, keepdim=True))
        parameter.grad.data.add_(rounded(loop, parameter.data), alpha=0.1)
    loop.step()


@recipe
def repair_gradients_that_are_not_finite(loop):
    with loop.model.weight.register_hook(lambda gradient: gradient / (rows(1, 11, WIDTH) > 0)):
        loop.both_backwards()
    for gradient in gradients_of(loop):
        torch.nan_to_num(gradient, nan=0, posinf=0, neginf=0, out=gradient)
    loop.step()


@recipe
def estimate_fisher_information_between_steps(loop):
    loop.backward(4)
    fisher = loop.model.weight.grad.data.square()
    loop.model.zero_grad()
    loop.whole_step()
    return fisher


@recipe
def penalize_the_norm_of_the_weights_gradient(loop):
    def loss(x, rank):
        value = loop.run(x)
        (gradient,) = torch.autograd.grad(value, loop.model.weight, create_graph=True)
        return value + gradient.float().square().sum()

    loop.step_on(loss)


@recipe
def balance_two_losses_by_their_gradients(loop):
    def loss(x, rank):
        losses = loop.run(x), loop.run(-x).sqrt()
        first, second = (
            torch.autograd.grad(one, loop.model.last.weight, retain_graph=True)[0] for one in losses
        )
        return losses[0] + losses[1] * first.float().norm() / second.float().norm()

    loop.step_on(loss, plainly=True)


@recipe
def backward_from_a_list_of_losses(loop):
    loop.first_micro_batch()
    for rank in loop.ranks:
        x = rows(loop.key(1, rank))
        share = 1 / (2 * len(RANKS)) if loop.engine is loop.model else 1
        with torch.device(x.device):  # A torch function mode, through which the call is dispatched again.
            torch.autograd.backward(tensors=[loop.run(x) * share, loop.run(-x) * share])
    loop.step()


@recipe
def checkpoint_the_whole_model(loop):
    def loss(x, rank):
        return checkpoint(loop.run, x.requires_grad_(), use_reentrant=True)

    loop.backward(0, loss)
    loop.step()
    loop.backward(1, loss, plainly=True)
    loop.step()


@recipe
def cache_gradients_of_embeddings(loop):
    """As contrastive losses do: a hook on the loss runs the model again, and a backward of its own."""

    def loss(x, rank):
        def again(gradient):
            with torch.enable_grad():
                loop.run(x).backward(gradient)

        stand_in = torch.ones((), requires_grad=True)
        stand_in.register_hook(again)
        return stand_in * 3

    loop.backward(0, loss)
    loop.step()
    loop.backward(1, loss, plainly=True)
    loop.step()


@recipe
def freeze_between_micro_batches(loop):
    loop.first_micro_batch()
    loop.model.blocks[0].requires_grad_(False)
    loop.backward(1)
    loop.step()
    loop.model.blocks[0].requires_grad_(True)


@recipe
def replace_each_gradient_after_each_micro_batch(loop):
    for micro_batch in range(2):
        loop.backward(micro_batch)
        for parameter in loop.model.parameters():
            if parameter.grad is not None:
                parameter.grad = parameter.grad * 0.5
        loop.step()


@recipe
def cancel_the_last_layers_gradients(loop):
    loop.both_backwards()
    for parameter in loop.model.last.parameters() if loop.step_number < 2 else ():
        parameter.grad = None
    loop.step()


@recipe
def clamp_weights_before_each_micro_batch(loop):
    for micro_batch in range(2):
        with loop.editing(loop.model.weight), torch.no_grad():
            loop.model.weight.clamp_(-0.25, 0.25)
        loop.backward(micro_batch)
        loop.step()


@recipe
def edit_weights_between_backward_and_step(loop):
    loop.both_backwards()
    with loop.editing(loop.model.weight), loop.editing(loop.model.last.bias):
        loop.model.weight.data.mul_(0.5)
        loop.model.last.bias.data[-1] = 1
    loop.step()


@recipe
def set_the_rate_by_hand(loop):
    for group in loop.returned.param_groups:
        group.update(lr=torch.tensor(0.1 / (1 + loop.step_number)), weight_decay=loop.step_number / 4)
    loop.whole_step()


@recipe
def roll_back_after_a_bad_step(loop):
    loop.whole_step()
    weights = {name: value.to(loop.dtype, copy=True) for name, value in loop.model.state_dict().items()}
    state = copy.deepcopy(loop.returned.state_dict())
    loop.step_on(lambda x, rank: loop.run(x) * 20)
    loop.returned.load_state_dict(state)
    loop.model.load_state_dict(weights)
    if loop.engine is not loop.model:  # A weight that has not changed keeps its precise master.
        for name, parameter in loop.model.named_parameters():
            shoal.utils.safe_set_full_fp32_param(parameter, weights[name])


WAYS = [(0, torch.float32), (1, torch.bfloat16), (2, torch.bfloat16), (3, torch.float32), (3, torch.bfloat16)]


@pytest.mark.parametrize(("name", "stage", "dtype"), in_turn(RECIPES, WAYS), ids=str)
def test_a_recipe_gives_what_a_plain_loop_does(name, stage, dtype):
    check(RECIPES[name], stage, dtype, {"stage3_param_persistence_threshold": 100})


def start(stage, accumulation=2, make_model=Model, **keys):
    model, config = build(make_model), config_of(stage, accumulation, gradient_clipping=0, **keys)
    return shoal.initialize(model=model, optimizer=sgd(model.parameters()), config=config)[0]


class WithoutHead(Model):
    def forward(self, x):
        return self.blocks[0](self.first(x))


@pytest.mark.parametrize("stage", STAGES)
def test_a_backward_in_two_parts_is_divided_once(stage):
    """As a chunked loss does it: the head is differentiated first, and then the rest from that gradient."""
    engine, plain = start(stage, make_model=WithoutHead), build(WithoutHead)
    hidden = engine(rows(0))
    cut = hidden.detach().requires_grad_()
    engine.module.last(cut).square().sum().backward()
    hidden.backward(cut.grad)
    (plain.last(plain(rows(0))).square().sum() / 2).backward()
    for name in ("first.weight", "last.weight"):
        torch.testing.assert_close(
            engine.module.get_parameter(name).grad.clone(), plain.get_parameter(name).grad
        )


BACKWARDS = {
    "of_one_engine": lambda first, second, x: first.backward(first(x) + second(x)),
    "divided_by_the_script": lambda first, second, x: first.backward(
        (first(x) + second(x)) / 2, scale_wrt_gas=False
    ),
    "plain": lambda first, second, x: (first(x) + second(x)).backward(),
    "plain_with_one_checkpointed": lambda first, second, x: (
        first(x) + checkpoint(second, x.requires_grad_(), use_reentrant=True)
    ).backward(),
}


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize("accumulation", [1, 2, 3])
@pytest.mark.parametrize("backward", BACKWARDS)
def test_a_loss_through_two_engines_is_divided_once_for_each(backward, accumulation, stage):
    engines = start(stage), start(stage, accumulation)
    for micro_batch in range(6):
        BACKWARDS[backward](*engines, rows(key_of(0, micro_batch, dist.get_rank())))
        for engine in engines:
            engine.step()
    for engine in engines:
        plain, count = build(Model), engine.gradient_accumulation_steps()
        optimizer = sgd(plain.parameters())
        for micro_batch in range(6):
            (sum(plain(rows(key_of(0, micro_batch, rank))) for rank in RANKS) / len(RANKS) / count).backward()
            if (micro_batch + 1) % count == 0:
                optimizer.step()
                optimizer.zero_grad()
        torch.testing.assert_close(weights_of(engine), dict(plain.named_parameters()))


def test_an_engine_does_not_inherit_the_loss_scale_of_another():
    first, second, plain = start(0, fp16={"enabled": True, "loss_scale": 64}), start(0), build(Model)
    first.backward(first(rows(0)) + second(rows(0)))
    (plain(rows(0)) / 2).backward()
    torch.testing.assert_close(second.module.weight.grad.clone(), plain.weight.grad)


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_one_rank_alone_may_take_state_dicts(stage, monkeypatch):
    monkeypatch.setattr("shoal._world.PATIENCE_SECONDS", 0)
    engine = start(stage, 1, bf16={"enabled": True})
    for key in range(2):
        engine.backward(engine(rows(key)))
        engine.step()
        if dist.get_rank() == 0:
            torch.save([engine.state_dict(), engine.optimizer.state_dict()], file := io.BytesIO())
            weights, optimizer = torch.load(io.BytesIO(file.getvalue()))
            assert torch.equal(weights["module.last.bias"], engine.module.last.bias) and optimizer["state"]


def test_a_model_without_an_engine_is_left_alone():
    engine, destroyed = start(3), start(2)
    destroyed.destroy()
    for model in (build(Model), destroyed.module):
        torch.save([model, copy.deepcopy(model)], file := io.BytesIO())
        assert b"shoal" not in file.getvalue()
        model(rows(0)).backward()
        expected = torch.autograd.grad(model(rows(0)), model.weight)[0]
        assert type(model.weight.grad) is torch.Tensor and torch.equal(model.weight.grad, expected)

        def update(weight=model.weight):
            return weight.data - weight.grad

        optimizer = sgd(model.parameters())
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "Dynamo")
            assert torch.equal(torch.compile(update, backend="eager", fullgraph=True)(), update())
            torch.compile(lambda model=model: model(rows(0)).backward(), backend="eager")()
            torch.compile(optimizer.step, backend="eager")()
    engine.destroy()


def test_a_copy_of_a_fused_optimizer_zeroes_gradients_as_it_was_told():
    twin = copy.deepcopy(shoal.ops.adam.FusedAdam([nn.Parameter(torch.ones(2))], set_grad_none=False))
    (parameter,) = twin.param_groups[0]["params"]
    parameter.grad = torch.ones(2)
    twin.zero_grad()
    assert parameter.grad.tolist() == [0, 0]
