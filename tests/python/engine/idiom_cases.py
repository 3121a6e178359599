"""What a script does between two steps gives what it gives in a plain loop, at every stage and in 16 bits.

Each idiom is one step of two micro-batches, written once for both loops. What it returns is compared too.
"""

import collections
import contextlib
import copy
import functools
import io
import warnings

import pytest
import torch
import torch.distributed as dist
from compare import STAGES, WIDTH, Mlp, build, config_of, in_turn, key_of, rows, weights_of
from model_cases import OFFLOADS, offloaded
from shoal.utils import safe_get_full_fp32_param, safe_set_full_fp32_param
from shoal.zero import GatheredParameters
from torch import nn
from torch.nn.utils import prune

import shoal

ACCUMULATION = 2
RANKS = range(dist.get_world_size())


def sgd(parameters):
    """Unlike Adam, it shows an error in a gradient's scale."""
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.8, weight_decay=0.1)


class Model(Mlp):
    def __init__(self):
        super().__init__()
        self.rare = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, rare=False):
        x = x.to(self.first.weight.dtype)
        return super().forward(self.rare(x) if rare else x).float().square().mean()

    @property
    def weight(self):
        return self.blocks[1].up.weight


class Loop:
    step_number = 0

    def key(self, micro_batch, rank):
        return key_of(self.step_number, micro_batch, rank)

    def first_micro_batch(self, plainly=False):
        self.backward(0, plainly=plainly)
        self.step()

    def both_backwards(self, plainly=False):
        self.first_micro_batch(plainly)
        self.backward(1, plainly=plainly)

    def whole_step(self):
        self.both_backwards()
        self.step()

    def step_on(self, loss, plainly=False):
        self.first_micro_batch()
        self.backward(1, loss, plainly)
        self.step()


class PlainLoop(Loop):
    """One process does all ranks' work. In 16 bits, each pass runs on a rounded copy of fp32 weights."""

    def __init__(self, dtype):
        self.model, self.dtype, self.micro_steps = build(Model), dtype, 0
        self.trained = dict(self.model.named_parameters())
        self.optimizer = self.returned = sgd(self.model.parameters())
        self.engine, self.ranks = self.model, RANKS

    def run(self, x, rare=False):
        rounded = {name: p.to(self.dtype) for name, p in self.model.named_parameters()}
        return torch.func.functional_call(self.model, rounded, (x, rare))

    def differentiate(self, loss, plainly=False, **options):
        (loss / (ACCUMULATION * len(RANKS))).backward(**options)

    def backward(self, micro_batch, loss=None, plainly=False):
        for rank in self.ranks:
            x = rows(self.key(micro_batch, rank))
            self.differentiate(loss(x, rank) if loss else self.run(x), plainly)

    def step(self):
        self.micro_steps += 1
        if self.micro_steps % ACCUMULATION == 0:
            self.optimizer.step()
            self.optimizer.zero_grad()

    def after_step(self, zero_grad):
        if self.micro_steps % ACCUMULATION == 0:
            zero_grad()

    def mean(self, values):
        return values

    @contextlib.contextmanager
    def editing(self, parameter):
        """An edit starts from the rounded weight, and leaves the precise value of what it does not change."""
        precise = parameter.detach().clone()
        rounded = parameter.data.copy_(precise.to(self.dtype)).clone()
        yield
        edited = parameter.detach().to(self.dtype).float()
        parameter.data.copy_(torch.where(edited == rounded, precise, edited))


class EngineLoop(Loop):
    backward = PlainLoop.backward

    def __init__(self, stage, dtype, zero):
        self.model, self.dtype = build(Model, dist.get_rank()), dtype
        self.trained = dict(self.model.named_parameters())
        self.optimizer = sgd(self.model.parameters())
        precision = {"bf16": {"enabled": dtype == torch.bfloat16}}
        config = config_of(stage, ACCUMULATION, zero, gradient_clipping=0, **precision)
        self.engine, self.returned, _, _ = shoal.initialize(
            model=self.model, optimizer=self.optimizer, config=config
        )
        self.ranks, self.run, self.step = [dist.get_rank()], self.engine, self.engine.step

    def differentiate(self, loss, plainly=False, **options):
        loss.backward(**options) if plainly else self.engine.backward(loss, **options)

    def after_step(self, zero_grad):
        zero_grad()

    def mean(self, values):
        """Of what each rank has only for its own rows."""
        dist.all_reduce(values := values.float())
        return values / len(RANKS)

    def editing(self, parameter):
        return contextlib.nullcontext()


IDIOMS = {}
READS_WEIGHTS = set()  # The idioms that use weights outside their modules.


def idiom(function):
    IDIOMS[function.__name__] = function
    return function


def between_backward_and_step(name, action):
    def one_step(loop):
        loop.both_backwards()
        result = action(loop)
        loop.step()
        return result

    IDIOMS[name] = one_step


def gradients_of(loop):
    return [p.grad for p in loop.model.parameters() if p.grad is not None]


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


def scale_in_place(loop):
    loop.model.weight.grad *= 3
    loop.model.last.bias.grad.data /= 2


def replace_some(loop):
    loop.model.weight.grad = loop.model.weight.grad.sign() * 0.01
    loop.model.last.bias.grad.data = loop.model.last.bias.grad.data * 2
    loop.model.first.weight.grad = None
    del loop.model.first.bias.grad
    loop.model.rare.bias.grad = mine = torch.ones(WIDTH)
    mine[2:] = 0.5
    return [p.grad is None for p in loop.model.parameters()]


def edit_through_views(loop):
    row, flat = loop.model.weight.grad[3], loop.model.last.weight.grad.data.view(-1)
    norms = [gradient.norm() for gradient in gradients_of(loop)]
    row.zero_()
    flat[::4] = 0.25
    loop.model.first.weight.grad[:, 2] = 0
    return norms, loop.model.weight.grad.clone()


for name, action in {
    "clip_by_norm": lambda loop: nn.utils.clip_grad_norm_(loop.model.parameters(), 0.1),
    "clip_by_largest": lambda loop: nn.utils.clip_grad_norm_(loop.engine.parameters(), 0.01, "inf"),
    "clip_by_value": lambda loop: nn.utils.clip_grad_value_(loop.model.parameters(), 0.01),
    "scale_all_at_once": lambda loop: torch._foreach_mul_(gradients_of(loop), 0.3),
    "read_gradients": lambda loop: torch.cat([gradient.flatten() for gradient in gradients_of(loop)]),
    "copy_a_gradient": lambda loop: (copy.deepcopy(loop.model.weight.grad), loop.model.weight.grad.detach()),
    "find_unused": lambda loop: [p.grad is None for p in loop.model.parameters()],
    "skip_the_update": lambda loop: loop.model.zero_grad(),
    "step_on_zeros": lambda loop: loop.returned.zero_grad(set_to_none=False),
    "move_to_where_it_is": lambda loop: loop.model.to(loop.model.weight.device) and None,
    "compare_identities": lambda loop: [p.grad is p.grad is p._grad for p in loop.model.parameters()],
    "assign_private_grad": lambda loop: setattr(loop.model.weight, "_grad", rows(1, 11, WIDTH) / 8),
    "add_noise": lambda loop: [
        gradient.add_(rows(3, *gradient.shape) / 8) for gradient in gradients_of(loop)
    ],
    "clamp_into_itself": lambda loop: torch.clamp(loop.model.weight.grad, max=0, out=loop.model.weight.grad),
    "copy_another_gradient": lambda loop: loop.model.weight.grad.copy_(loop.model.blocks[0].up.weight.grad),
    "edit_gradient_in_numpy": lambda loop: loop.model.weight.grad.numpy().fill(0.125),
    "set_through_a_mask": lambda loop: loop.model.weight.grad.__setitem__(rows(1, 11, WIDTH) > 0, 0.25),
    "gradient_as_numbers": lambda loop: (
        loop.model.last.bias.grad.tolist(),
        float(loop.model.weight.grad[0, 0]),
    ),
    "total_norm": lambda loop: nn.utils.get_total_norm(gradients_of(loop), foreach=True),
    "save_a_gradient": lambda loop: saved_and_loaded(loop.model.weight.grad),
    "scale_in_place": scale_in_place,
    "replace_some": replace_some,
    "edit_through_views": edit_through_views,
}.items():
    between_backward_and_step(name, action)


def dropping(owner, set_to_none):
    def one_step(loop):
        zero_grad = getattr(loop, owner).zero_grad
        loop.backward(0)
        loop.step()
        loop.backward(7, lambda x, rank: loop.run(x) * float("nan"))
        zero_grad(set_to_none=set_to_none)
        loop.backward(1)
        loop.step()

    return one_step


for owner in ("model", "optimizer", "returned", "engine"):
    IDIOMS[f"zero_grad_of_{owner}"] = dropping(owner, set_to_none=owner != "optimizer")


@idiom
def zero_grad_after_every_step(loop):
    for micro_batch in range(ACCUMULATION):
        loop.backward(micro_batch)
        loop.step()
        for owner in (loop.model, loop.optimizer, loop.returned, loop.engine):
            loop.after_step(owner.zero_grad)


@idiom
def zero_grad_of_one_block(loop):
    loop.backward(0)
    loop.model.blocks[2].zero_grad()
    loop.step()
    loop.backward(1)
    loop.step()


@idiom
def clip_every_micro_batch(loop):
    norms = []
    for micro_batch in range(ACCUMULATION):
        loop.backward(micro_batch)
        norms.append(nn.utils.clip_grad_norm_(loop.model.parameters(), 0.2))
        loop.step()
    return norms


@idiom
def clip_what_only_one_rank_used(loop):
    loop.first_micro_batch()
    loop.backward(1, lambda x, rank: loop.run(x, rare=rank == 0))
    norm = nn.utils.clip_grad_norm_(loop.model.parameters(), 0.1)
    loop.step()
    return norm


@idiom
def edit_a_view_between_two_backwards(loop):
    loop.both_backwards()
    view = loop.model.weight.grad[1:4]
    view.mul_(-2)
    loop.backward(2, plainly=True)
    loop.step()


@idiom
def mix_both_kinds_of_backward(loop):
    loop.backward(0, plainly=True)
    loop.backward(2)
    loop.step()
    loop.backward(1, plainly=True)
    loop.step()


@idiom
def go_on_after_a_backward_that_failed(loop):
    def fail(*_):
        raise MemoryError

    with loop.model.blocks[1].register_full_backward_hook(fail), pytest.raises(MemoryError):
        loop.backward(5)
    loop.model.zero_grad()
    for micro_batch in range(ACCUMULATION):
        loop.backward(micro_batch, plainly=True)
        loop.step()


@idiom
def reset_the_optimizer(loop):
    loop.whole_step()
    loop.returned.__setstate__({"state": collections.defaultdict(dict)})


def with_both_kinds_of_backward(function):
    IDIOMS[f"{function.__name__}_of_plain_backward"] = functools.partial(function, plainly=True)
    return idiom(function)


@with_both_kinds_of_backward
def gradients_outside_the_model(loop, plainly=False):
    outside, inputs = torch.ones(WIDTH, requires_grad=True), []

    def loss(x, rank):
        inputs.append(x.requires_grad_())
        return loop.run(x * outside)

    for micro_batch in range(ACCUMULATION):
        loop.backward(micro_batch, loss, plainly)
        loop.step()
    return loop.mean(outside.grad), loop.mean(sum(x.grad for x in inputs))


@with_both_kinds_of_backward
def hooks_see_and_change_gradients(loop, plainly=False):
    seen = []

    def on_weight(gradient):
        seen.append(gradient.float().sum())
        return gradient * 2

    def on_activation(module, inputs, outputs):
        seen.append(outputs[0].float().sum())

    with (
        loop.model.weight.register_hook(on_weight),
        loop.model.last.register_full_backward_hook(on_activation),
    ):
        loop.both_backwards(plainly)
    loop.step()
    return loop.mean(torch.stack([sum(seen[::2]), sum(seen[1::2])]))


@idiom
def mask_after_accumulating(loop):
    def mask(parameter):
        parameter.grad[:5] = 0

    with loop.model.weight.register_post_accumulate_grad_hook(mask):
        loop.whole_step()


@idiom
def freeze_every_other_step(loop):
    loop.model.blocks[0].requires_grad_(loop.step_number % 2 == 0)
    loop.whole_step()


@idiom
def backward_into_some_parameters(loop):
    chosen = [*loop.model.blocks[1].parameters(), loop.model.first.weight]
    for micro_batch in range(ACCUMULATION):
        for rank in loop.ranks:
            loop.differentiate(loop.run(rows(loop.key(micro_batch, rank))), plainly=True, inputs=chosen)
        loop.step()


@idiom
def train_on_adversarial_inputs(loop):
    def loss(x, rank):
        (direction,) = torch.autograd.grad(loop.run(x.requires_grad_()), x)
        return loop.run(x.detach() + direction)

    loop.step_on(loss)


@with_both_kinds_of_backward
def penalize_the_inputs_gradient(loop, plainly=False):
    def loss(x, rank):
        value = loop.run(x.requires_grad_())
        return value + torch.autograd.grad(value, x, create_graph=True)[0].square().sum()

    loop.step_on(loss, plainly)


@idiom
def backward_through_vmap(loop):
    loop.step_on(lambda x, rank: torch.vmap(loop.run)(x[:, None]).mean())


@idiom
def jacobian_of_the_inputs(loop):
    loop.whole_step()
    return torch.func.jacrev(loop.run)(rows(1)), torch.autograd.functional.jacobian(loop.run, rows(1))


@idiom
def backward_twice_through_one_graph(loop):
    loop.first_micro_batch()
    for rank in loop.ranks:
        loss = loop.run(rows(loop.key(1, rank)))
        loop.differentiate(loss, retain_graph=True)
        loop.differentiate(loss.square(), plainly=True)
    loop.step()


@idiom
def backward_from_a_given_gradient(loop):
    loop.first_micro_batch()
    for rank in loop.ranks:
        losses = loop.run(rows(loop.key(1, rank))) * torch.ones(2)
        loop.differentiate(losses, plainly=True, gradient=torch.tensor([0.25, 1]))
    loop.step()


@idiom
def add_a_loss_on_an_activation(loop):
    def loss(x, rank):
        seen = []
        with loop.model.blocks[1].up.register_forward_hook(lambda module, _, output: seen.append(output)):
            return loop.run(x) + seen[0].float().square().mean()

    loop.step_on(loss)


@idiom
def keep_activations_on_the_host(loop):
    with torch.autograd.graph.save_on_cpu():
        loop.whole_step()


@idiom
def look_for_anomalies(loop):
    with torch.autograd.set_detect_anomaly(True):
        loop.whole_step()


@idiom
def drop_a_block(loop):
    if loop.step_number == 1:
        del loop.model.blocks[2]
    loop.whole_step()


@idiom
def reorder_the_blocks(loop):
    loop.model.blocks[0], loop.model.blocks[2] = loop.model.blocks[2], loop.model.blocks[0]
    loop.whole_step()


@idiom
def tie_weights_of_two_blocks(loop):
    loop.whole_step()
    loop.model.blocks[0].up.weight = loop.model.weight
    loop.model.blocks[2].down.weight = loop.model.blocks[1].down.weight


@idiom
def freeze_between_forward_and_backward(loop):
    def loss(x, rank):
        loop.model.blocks[0].requires_grad_(False)
        value = loop.run(x)
        loop.model.blocks[0].requires_grad_(True)
        return value

    loop.step_on(loss)


@idiom
def assign_new_data(loop):
    loop.whole_step()
    loop.model.weight.data = rows(1, 11, WIDTH).to(loop.dtype).to(loop.model.weight.dtype) / 4


def reading_weights(function):
    READS_WEIGHTS.add(function.__name__)
    return idiom(function)


@reading_weights
def assign_gradients_from_autograd(loop):
    used = [p for name, p in loop.model.named_parameters() if "rare" not in name]
    losses = [loop.run(rows(loop.key(0, rank))) for rank in loop.ranks]
    loop.step()
    for parameter, gradient in zip(used, torch.autograd.grad(sum(losses) / len(losses), used), strict=True):
        parameter.grad = gradient
    loop.step()


@reading_weights
def penalize_weights_in_the_loss(loop):
    loop.first_micro_batch()
    loop.backward(1, lambda x, rank: loop.run(x) + loop.model.weight.to(loop.dtype).float().abs().sum() / 64)
    norm = nn.utils.clip_grad_norm_(loop.model.parameters(), 0.1)
    loop.step()
    return norm


@reading_weights
def keep_an_average_of_the_weights(loop):
    if loop.step_number == 0:
        loop.average = torch.optim.swa_utils.AveragedModel(loop.model).float()
    loop.whole_step()
    loop.average.update_parameters(copy.deepcopy(loop.model).float())
    return nn.utils.parameters_to_vector(loop.average.parameters()).detach()


@idiom
def evaluate_between_micro_batches(loop):
    loop.first_micro_batch()
    with torch.inference_mode():
        loss = loop.run(rows(5))
    loop.run(rows(6))  # With a graph that is never used.
    loop.backward(1)
    loop.step()
    return loss.clone()


@idiom
def replace_a_layer(loop):
    if loop.step_number == 1:
        loop.model.blocks[0].down = build(lambda: nn.Linear(11, WIDTH)).to(loop.model.weight.dtype)
        loop.model.blocks[0].down.requires_grad_(False)
    loop.whole_step()


@idiom
def train_a_new_layer_with_its_own_optimizer(loop):
    if loop.step_number == 0:
        loop.model.blocks[0].down = build(lambda: nn.Linear(11, WIDTH)).to(loop.model.weight.dtype)
        loop.second = sgd(loop.model.blocks[0].down.parameters())
    loop.both_backwards()
    gradient = loop.model.blocks[0].down.bias.grad.float().clone()
    loop.step()
    if loop.dtype == torch.float32:  # It has no masters.
        loop.second.step()
    loop.second.zero_grad()
    return gradient


@idiom
def load_a_whole_state_dict(loop):
    loop.whole_step()
    state = {name: values.to(loop.dtype) for name, values in build(Model, 5).state_dict().items()}
    return loop.model.load_state_dict(state).missing_keys


@reading_weights
def save_with_other_weights_swapped_in(loop):
    own = {parameter: parameter.data for parameter in loop.model.parameters()}
    with loop.editing(loop.model.weight):
        loop.model.weight.data = rows(1, 11, WIDTH).to(loop.model.weight.dtype)
        if isinstance(loop, EngineLoop):
            weights_of(loop.engine)
        loop.model.weight.data = own[loop.model.weight]
    if isinstance(loop, PlainLoop):  # The engine's master has followed the other weights and come back.
        loop.model.weight.data.copy_(loop.model.weight.to(loop.dtype))
    loop.whole_step()


@reading_weights
def transform_with_torch_func(loop):
    loop.whole_step()
    values = {name: p.detach().to(loop.dtype) for name, p in loop.model.named_parameters()}
    return torch.func.grad(lambda given: torch.func.functional_call(loop.model, given, rows(1)))(values)


@reading_weights
def penalize_weights_in_a_plain_backward(loop):
    loop.step_on(lambda x, rank: loop.run(x) + loop.model.weight.to(loop.dtype).float().abs().mean(), True)


@reading_weights
def keep_backups_while_data_is_replaced(loop):
    weight = loop.model.weight
    backups = weight.detach(), weight.data, loop.model.state_dict()["blocks.1.up.weight"][2:]
    others, before = loop.model.first.weight.detach(), copy.deepcopy(backups)
    weight.data = new = rows(1, 11, WIDTH).to(loop.dtype).to(weight.dtype) / 4
    loop.whole_step()
    assert all(map(torch.equal, backups, before))
    assert torch.equal(new, weight) and torch.equal(others, loop.model.first.weight)


@reading_weights
def cast_and_cast_back(loop):
    loop.whole_step()
    dtype = loop.model.weight.dtype
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        loop.model.double().to(dtype)


@reading_weights
def share_the_memory(loop):
    loop.model.share_memory()
    loop.whole_step()


@reading_weights
def pickle_the_model(loop):
    loop.whole_step()
    torch.save(loop.model, file := io.BytesIO())
    twin = torch.load(io.BytesIO(file.getvalue()), weights_only=False).to(loop.dtype)
    twin(rows(1)).backward()
    return twin.weight.grad.float()


@reading_weights
def prune_a_layer(loop):
    if loop.step_number == 1:
        prune.custom_from_mask(loop.model.blocks[0].up, "weight", rows(1, 11, WIDTH) > 0)
        loop.model.blocks[0].up.weight_mask.data = loop.model.blocks[0].up.weight_mask.to(loop.dtype)
    loop.whole_step()


@reading_weights
def parametrize_a_layer(loop):
    if loop.step_number == 1:
        nn.utils.parametrize.register_parametrization(loop.model.blocks[0].up, "weight", nn.Tanh())
    loop.whole_step()


@reading_weights
def perturb_the_weights_for_one_backward(loop):
    loop.first_micro_batch()
    backup = loop.model.weight.data.clone()
    loop.model.weight.data.mul_(2)
    loop.backward(1)
    loop.model.weight.data = backup
    loop.step()


def editing(name, edit):
    def one_step(loop):
        loop.both_backwards()
        loop.step()
        with loop.editing(loop.model.weight):
            edit(loop)

    IDIOMS[name] = one_step
    READS_WEIGHTS.add(name)


def edit_an_old_alias(loop):
    loop.alias = getattr(loop, "alias", None) if loop.step_number else loop.model.weight.data
    loop.alias[2].clamp_(max=0.125)


def swap_rows_in_numpy(loop):
    bits = loop.model.weight.detach().view(torch.int16).numpy()
    bits[[0, 1]] = bits[[1, 0]]


def broadcast_from_the_last_rank(loop):
    weight = loop.model.weight.detach()
    if RANKS[-1] in loop.ranks:
        weight.fill_(0.25)
    if isinstance(loop, EngineLoop):
        dist.broadcast(weight, RANKS[-1])


def assign_data_and_then_set_the_master(loop):
    loop.model.weight.data = torch.zeros_like(loop.model.weight)
    values = rows(2, 11, WIDTH).to(loop.dtype).float() / 4
    if isinstance(loop, EngineLoop):
        safe_set_full_fp32_param(loop.model.weight, values)
    else:
        loop.model.weight.data = values


def transpose_data(loop):
    loop.whole_step()
    with loop.editing(weight := loop.model.first.weight):
        weight.data = weight.data.T


reading_weights(transpose_data)
for name, edit in {
    "broadcast_from_the_last_rank": broadcast_from_the_last_rank,
    "assign_data_and_then_set_the_master": assign_data_and_then_set_the_master,
    "edit_data": lambda loop: loop.model.weight.data.mul_(0.5),
    "edit_some_data": lambda loop: loop.model.weight.data[-1].zero_(),
    "edit_an_old_alias": edit_an_old_alias,
    "edit_through_dlpack": lambda loop: torch.from_dlpack(loop.model.weight.detach())[-1, -1].fill_(0.5),
    "swap_rows_in_numpy": swap_rows_in_numpy,
    "scale_all_data_at_once": lambda loop: torch._foreach_mul_([loop.model.weight.data], -1),
    "assign_data": lambda loop: setattr(loop.model.weight, "data", loop.model.weight.data.flip(0)),
    "initialize_again": lambda loop: nn.init.constant_(loop.model.weight, 0.25),
    "load_a_state_dict": lambda loop: loop.model.load_state_dict(
        {"blocks.1.up.weight": rows(1, 11, WIDTH)}, strict=False
    ),
    "from_a_vector": lambda loop: nn.utils.vector_to_parameters(
        rows(2, 77).to(loop.model.weight.dtype) / 4, [loop.model.weight]
    ),
    "edit_the_state_dict": lambda loop: loop.model.state_dict()["blocks.1.up.weight"].neg_(),
}.items():
    editing(name, edit)


def run_steps(loop, one_step):
    results = []
    for loop.step_number in range(3):
        results.append(one_step(loop))
    loop.both_backwards()  # So that an edit which a step undoes would show.
    loop.step()
    return results


def check(one_step, stage, dtype, zero):
    plain, sharded = PlainLoop(dtype), EngineLoop(stage, dtype, zero)
    # bf16 has 8 bits, and a master that differs in its last bit can tip a weight's rounding.
    tolerance = {"rtol": 1e-4, "atol": 1e-6} if dtype == torch.float32 else {"rtol": 2**-7, "atol": 1e-3}
    torch.testing.assert_close(run_steps(sharded, one_step), run_steps(plain, one_step), **tolerance)
    weights = {name: safe_get_full_fp32_param(p) for name, p in sharded.trained.items()}
    torch.testing.assert_close(weights, plain.trained, **tolerance)


# In this order, an idiom's two usual ways differ in precision.
WAYS = [(stage, dtype) for stage in (0, 1, 2) for dtype in (torch.float32, torch.bfloat16)]
WAYS += [(3, torch.bfloat16), (3, torch.float32)]


@pytest.mark.parametrize(("name", "stage", "dtype"), in_turn(IDIOMS, WAYS), ids=str)
def test_an_idiom_gives_what_a_plain_loop_does(name, stage, dtype):
    # At stage 3 the largest weights are released, unless the idiom edits one.
    check(
        IDIOMS[name],
        stage,
        dtype,
        {"stage3_param_persistence_threshold": 100 if name in READS_WEIGHTS else 50},
    )


@pytest.mark.few_ranks
@pytest.mark.parametrize("offload", [name for name in OFFLOADS if name != "zenflow"])
@pytest.mark.parametrize(
    "name", ["clip_every_micro_batch", "replace_some", "mix_both_kinds_of_backward", "edit_through_dlpack"]
)
def test_idioms_with_offload(name, offload):
    stage, zero = offloaded(offload)
    check(
        IDIOMS[name],
        stage,
        torch.bfloat16,
        zero | {"stage3_param_persistence_threshold": 100 if name in READS_WEIGHTS else 50},
    )


def test_reading_gradients_changes_no_bit():
    def reading(loop):
        loop.both_backwards()
        torch.stack([gradient.norm() for gradient in gradients_of(loop)])
        loop.step()

    read, unread = (EngineLoop(2, torch.float32, {}) for _ in range(2))
    run_steps(read, reading)
    run_steps(unread, lambda loop: (loop.both_backwards(), loop.step()))
    torch.testing.assert_close(weights_of(read.engine), weights_of(unread.engine), rtol=0, atol=0)


def test_one_rank_alone_may_read_a_gradient_at_stage_0():
    plain, sharded = PlainLoop(torch.float32), EngineLoop(0, torch.float32, {})
    plain.both_backwards()
    sharded.both_backwards()
    if dist.get_rank() == 0:
        torch.testing.assert_close(sharded.model.weight.grad.clone(), plain.model.weight.grad)
    sharded.step()


def test_what_cannot_work_names_the_way_to_do_it():
    loop = EngineLoop(3, torch.float32, {})
    loop.both_backwards()
    kept = loop.model.weight.grad
    with pytest.raises(ValueError, match=r"blocks\.1\.up\.weight.*shape"):
        loop.model.weight.grad = torch.ones(2)
    loop.step()
    with pytest.raises(ValueError, match=r"grad\.clone\(\)"):
        kept.norm()
    if len(RANKS) > 1:
        with pytest.raises(RuntimeError, match="GatheredParameters"):
            loop.model.weight.data.mul_(0.5)
        with pytest.raises(ValueError, match=r"blocks\.1\.up\.weight.*clone\(\)"):
            nn.Parameter(torch.zeros(11, WIDTH)).data = loop.model.weight.data


@pytest.mark.skipif(len(RANKS) == 1, reason="one rank releases nothing")
def test_edits_of_gathered_parameters_without_a_modifier_rank_are_discarded_with_a_warning():
    weight = EngineLoop(3, torch.bfloat16, {}).model.weight
    before = safe_get_full_fp32_param(weight)
    for edit in (nn.init.zeros_, lambda p: p.data[3].neg_(), lambda p: setattr(p, "data", p.data.flip(0))):
        with pytest.warns(match="modifier_rank"), GatheredParameters(weight):
            edit(weight)
    assert torch.equal(safe_get_full_fp32_param(weight), before)
    with warnings.catch_warnings(), GatheredParameters(weight):
        warnings.simplefilter("error")
        with GatheredParameters(weight, modifier_rank=0):
            weight.data.zero_()


@pytest.mark.skipif(len(RANKS) == 1, reason="one rank releases nothing")
def test_a_backup_of_released_data_cannot_be_restored():
    weight = EngineLoop(3, torch.float32, {}).model.weight
    weight.data = backup = weight.data
    weight.data = torch.zeros(weight.shape)
    with pytest.raises(ValueError, match=r"clone\(\).*GatheredParameters"):
        weight.data = backup
    with pytest.raises(ValueError, match=r"blocks\.1\.up\.weight.*shape"):
        weight.data = torch.zeros(3)


@pytest.mark.parametrize("stage", [0, 3])
def test_training_after_a_cast_names_the_cast(stage):
    loop = EngineLoop(stage, torch.float32, {"stage3_param_persistence_threshold": 50})
    with pytest.raises(ValueError, match=r"half\(\).*before initialize"):
        with (
            pytest.warns(match=r"half\(\)")
            if not loop.engine._native.releases_weights
            else contextlib.nullcontext()
        ):
            loop.model.half()
        loop.whole_step()  # Until then, a model whose weights are whole may be exported or evaluated.
    loop.model.float()
    loop.step()


def test_an_fp16_weight_can_be_edited_through_numpy():
    model = build(Model)
    config = config_of(2, fp16={"enabled": True, "loss_scale": 8})
    engine = shoal.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), 0), config=config)[0]
    model.weight.detach().numpy()[:] = 0.25
    engine.backward(engine(rows(0)))
    engine.step()
    assert engine.was_step_applied() and (model.weight == 0.25).all()


@pytest.mark.parametrize("stage", [0, 3])
def test_tying_through_data_is_refused(stage):
    model = EngineLoop(stage, torch.float32, {}).model
    with pytest.raises(ValueError, match=r"blocks\.1\.up\.weight.*assign the parameter"):
        model.blocks[2].up.weight.data = model.weight.data


@pytest.mark.filterwarnings("ignore:Using backward")
@pytest.mark.parametrize("stage", [0, 3])
def test_a_gradient_that_should_have_a_graph_is_refused(stage):
    loop = EngineLoop(stage, torch.float32, {})
    loop.run(rows(0)).backward(create_graph=True)
    with pytest.raises(ValueError, match=r"create_graph.*autograd\.grad"):
        loop.model.weight.grad.square()
    assert loop.model.weight.grad.detach().norm() > 0
    loop.backward(1)
    assert loop.model.weight.grad.norm() > 0


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("plainly", [False, True])
def test_gradients_of_parameters_in_no_group_are_averaged_by_every_backward(stage, plainly):
    model, plain = build(Model), build(Model)
    config = config_of(stage, 2)
    engine = shoal.initialize(model=model, optimizer=sgd(model.blocks.parameters()), config=config)[0]
    loss = engine(rows(dist.get_rank()))
    loss.backward() if plainly else engine.backward(loss)
    (sum(plain(rows(rank)) for rank in RANKS) / len(RANKS) / 2).backward()
    torch.testing.assert_close(model.last.weight.grad, plain.last.weight.grad)


@pytest.mark.few_ranks
def test_one_rank_alone_may_use_persistent_parameters():
    loop, plain = (
        EngineLoop(3, torch.float32, {"stage3_param_persistence_threshold": 50}),
        PlainLoop(torch.float32),
    )
    for one in (loop, plain):
        one.both_backwards()
        one.step()
    if dist.get_rank() == 0:
        torch.testing.assert_close(loop.model.last(rows(0)), plain.model.last(rows(0)))
        torch.testing.assert_close(loop.model.first.state_dict(), plain.model.first.state_dict())
    loop.both_backwards()


class Routed(Model):
    _keep_in_fp32_modules_strict = ("score_bias",)
    _keep_in_fp32_modules = ("blocks.*.down",)

    def __init__(self):
        super().__init__()
        self.blocks[1].score_bias = nn.Parameter(torch.tensor([8.001, 8.002]))
        self.score_bias = nn.Parameter(torch.tensor([8.001, 8.002]), requires_grad=False)
        self.blocks[1].register_forward_hook(lambda block, _, x: x * block.score_bias.diff().item() * 1000)


@pytest.mark.few_ranks
@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("sharded_from_the_start", [False, True])
@pytest.mark.parametrize(("precision", "also"), [("bf16", ()), ("fp16", ("down",))])
def test_modules_that_a_model_keeps_in_fp32_stay_so(stage, sharded_from_the_start, precision, also):
    config = config_of(stage, **{precision: {"enabled": True}})
    with shoal.zero.Init(config_dict_or_path=config, enabled=sharded_from_the_start):
        model = build(Routed)
    engine = shoal.initialize(model=model, optimizer=sgd(model.parameters()), config=config)[0]
    for name, parameter in model.named_parameters():
        assert (parameter.dtype == torch.float32) == any(part in name for part in ("score_bias", *also)), name
    for name in ("score_bias", "blocks.1.score_bias"):
        assert weights_of(engine)[name].tolist() == pytest.approx([8.001, 8.002], abs=1e-6)
