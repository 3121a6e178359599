"""Any module trains as it does in plain PyTorch."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
from compare import (
    CLIPPING,
    STAGES,
    WIDTH,
    Block,
    Mlp,
    adamw,
    assert_same_weights,
    build,
    compare,
    config_of,
    key_of,
    rows,
    shared_folder,
    start,
    train,
    train_plainly,
)
from models import T5, Bert, Llama, tokens, with_lora
from torch import nn
from torch.utils.checkpoint import checkpoint

import shoal

every_stage = pytest.mark.parametrize("stage", STAGES)


@pytest.mark.few_ranks
@every_stage
@pytest.mark.parametrize("model", [Mlp, Bert, T5])
def test_models(model, stage):
    compare(model, stage, accumulate=1 + (stage + dist.get_world_size()) % 2, steps=2)


class Convolutions(nn.Sequential):
    def __init__(self):
        first = nn.Conv2d(2, 5, 3, bias=False), nn.BatchNorm2d(5), nn.ReLU(inplace=True)
        super().__init__(*first, nn.Conv2d(5, 3, 2), nn.Flatten(), nn.Linear(12, 2))
        self.to(memory_format=torch.channels_last)

    def loss(self, run, key):
        return run(rows(key, 3, 2, 5, 5)).square().mean()


@pytest.mark.few_ranks
@every_stage
def test_batch_norm_matches_distributed_data_parallel(stage):
    plain = build(Convolutions)
    parallel, optimizer, norms = nn.parallel.DistributedDataParallel(plain), adamw(plain), []
    for step in range(3):
        optimizer.zero_grad()
        plain.loss(parallel, key_of(step, 0, dist.get_rank())).backward()
        norms.append(nn.utils.clip_grad_norm_(plain.parameters(), CLIPPING).item())
        optimizer.step()
    engine = start(Convolutions, stage)
    assert train(engine, 3) == pytest.approx(norms, rel=1e-4)
    assert_same_weights(engine, plain)
    if dist.get_rank() == 0:  # Elsewhere, DistributedDataParallel has replaced them with rank 0's.
        torch.testing.assert_close(dict(engine.module.named_buffers()), dict(plain.named_buffers()))


class Awkward(Mlp):
    """Has unused, frozen and tied parameters, a block that is called twice, and one that is never called."""

    def __init__(self):
        super().__init__()
        self.blocks.extend([Block(), Block()])
        self.blocks[1].rare, self.unused = nn.Linear(WIDTH, WIDTH), nn.Linear(2, 2)
        self.first.requires_grad_(False)
        self.blocks[0].requires_grad_(False)
        self.blocks[2].requires_grad_(False)
        self.blocks[3].up.bias.requires_grad_(False)
        self.blocks[3].down.weight = self.blocks[1].down.weight
        self.counts = nn.Parameter(torch.arange(3), requires_grad=False)

    def forward(self, x):
        x = self.first(x)
        for index in (0, 1, 2, 3, 1):
            x = self.blocks[index](x).mul_(0.9)
        return self.last(x)


class Branching(Mlp):
    """Ranks run different blocks, in different orders."""

    def forward(self, x, key):
        for block in [self.blocks[:1], self.blocks[::-1], []][key % 10]:
            x = block(x)
        return self.last(self.first(x))

    def loss(self, run, key):
        return run(rows(key), key).square().mean()


@dataclasses.dataclass
class Outputs:
    main: torch.Tensor
    extras: dict


class SeveralOutputs(Mlp):
    """One loss comes from a side channel, and one output is dropped, so that its head stays unused."""

    def __init__(self):
        super().__init__()
        self.dropped = nn.Linear(WIDTH, 2)
        self.blocks[1].up.register_forward_hook(self.keep)

    def keep(self, module, inputs, output):
        self.inner = output

    def forward(self, x):
        states = [self.first(x)]
        for block in self.blocks:
            states.append(block(states[-1]))
        return Outputs(self.last(states[-1]), {"states": tuple(states), "dropped": self.dropped(states[1])})

    def losses(self, run, key):
        outputs = run(rows(key))
        return outputs.main.square().mean(), outputs.extras["states"][2].sin().mean() + self.inner.mean()

    def loss(self, run, key):
        return sum(self.losses(run, key))


class TwoPasses(Mlp):
    def loss(self, run, key):
        run(rows(key))  # Never differentiated.
        first = run(rows(key))
        with torch.no_grad():
            target = run(rows(key + 1))
        return (first * run(rows(key + 2)) - target).square().mean()


class Opaque(Mlp):
    def forward(self, x):
        return torch.distributions.Normal(super().forward(x), 1)

    def loss(self, run, key):
        return -run(rows(key)).log_prob(torch.ones(5)).mean()


class Parts(Mlp):
    """Its own forward is never called."""

    def loss(self, run, key):
        return (
            self.last(self.blocks[2].down(self.blocks[2].up(self.blocks[0](self.first(rows(key))))))
            .square()
            .mean()
        )


class Penalized(Mlp):
    """The loss reads weights outside the model, and differentiates through it twice."""

    def loss(self, run, key):
        before = self.blocks[1].up.weight.square().sum()
        x = rows(key).requires_grad_()
        (slope,) = torch.autograd.grad(run(x).sum(), x, create_graph=True)
        return slope.square().mean() + 0.1 * (before + self.last.bias.abs().sum())


class Borrowing(Mlp):
    def __init__(self):
        super().__init__()
        shoal.zero.register_external_parameter(self.blocks[2], self.blocks[0].down.weight)
        self.blocks[2].register_forward_hook(self.borrow)

    def borrow(self, module, inputs, output):
        return output * self.blocks[0].down.weight.sum(1)


@every_stage
@pytest.mark.parametrize("model", [Awkward, SeveralOutputs, TwoPasses, Opaque, Parts, Borrowing])
def test_awkward_graphs(model, stage):
    compare(model, stage, accumulate=2)


@pytest.mark.few_ranks
@pytest.mark.parametrize("stage", [0, 1, 2])
@pytest.mark.parametrize("model", [Branching, Penalized])
def test_what_kept_weights_allow(model, stage):
    compare(model, stage, accumulate=2)


def test_ranks_may_branch_inside_a_leaf():
    compare(Branching, 3, zero={"leaf_module": {"names": ["blocks"]}})

    def marked():
        model = Branching()
        assert shoal.utils.set_z3_leaf_modules(model, [Branching]) == [model]
        return model

    compare(marked, 3)


@every_stage
def test_a_backward_for_each_loss(stage):
    def backward(engine, key):
        first, second = engine.module.losses(engine, key)
        engine.backward(first, retain_graph=True)
        engine.backward(second)

    compare(SeveralOutputs, stage, backward=backward, accumulate=2)


@every_stage
def test_a_plain_backward(stage):
    compare(Mlp, stage, backward=lambda engine, key: engine.loss(engine, key).backward(), accumulate=3)


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("span", ["inside", "one", "two", "twice", "all"])
def test_activation_checkpointing(span, reentrant, stage):
    def again(function, x):
        return checkpoint(function, x, use_reentrant=reentrant)

    class Recomputed(Mlp):
        def __init__(self):
            super().__init__()
            if span == "inside":
                block = self.blocks[1]
                block.forward = lambda x: again(lambda x: Block.forward(block, x), x)

        def forward(self, x):
            a, b, c = self.blocks
            x = self.first(x)
            if span in ("one", "twice"):
                x = again(c, again(b, again(a, again(b, x) if span == "twice" else x)))
            else:
                x = c(again(lambda x: b(a(x)).sin(), x) if span == "two" else b(a(x)))
            return self.last(x)

        def loss(self, run, key):
            x = rows(key).requires_grad_()
            return (again(run, x) if span == "all" else run(x)).square().mean()

    compare(Recomputed, stage, accumulate=2, steps=2)


@pytest.mark.parametrize(("stage", "reentrant"), [(2, False), (3, True), (3, False)])
def test_lora_with_recomputation(stage, reentrant):
    def adapted():
        model = Llama()
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
        return with_lora(model)

    compare(adapted, stage, steps=2)


@pytest.mark.few_ranks
@pytest.mark.parametrize("model", [Llama, T5])
def test_generating_at_stage_3_with_ranks_that_finish_apart(model):
    plain = build(model).eval()
    engine = start(model, 3, optimizer=None).eval()
    options = {
        "max_new_tokens": 2 + dist.get_rank(),
        "min_new_tokens": 2 + dist.get_rank(),
        "do_sample": False,
    }
    prompt = tokens(dist.get_rank())
    assert torch.equal(engine.generate(prompt, **options), plain.generate(prompt, **options))


def test_one_rank_alone_may_run_gathered_weights():
    engine = start(Mlp, 3)
    with shoal.zero.GatheredParameters(engine.parameters()), torch.no_grad():
        if dist.get_rank() == 0:
            assert torch.equal(engine(rows(0)), build(Mlp)(rows(0)))
    train(engine, 1)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_loss_through_an_engine_with_no_optimizer(stage):
    judges = [build(Block).requires_grad_(False)]

    class Judged(Mlp):
        def forward(self, x):
            return self.last(self.blocks[1](judges[0](self.blocks[0](self.first(x)))))

    plain = build(Judged)
    expected = train_plainly(plain, adamw(plain), 3)
    judges[0], optimizer, _, _ = shoal.initialize(model=judges[0], config=config_of(3))
    engine = start(Judged, stage)
    assert optimizer is None
    assert train(engine, 3) == pytest.approx(expected, rel=1e-4)
    assert_same_weights(engine, plain)
    with pytest.raises(ValueError, match="no optimizer"):
        judges[0].backward(torch.zeros(()))


def test_two_engines_train_in_turn():
    engines, plain = [start(Mlp, 3), start(Mlp, 1)], build(Mlp)
    expected = train_plainly(plain, adamw(plain), 2)
    for norm in expected:
        assert [train(engine, 1)[0] for engine in engines] == pytest.approx([norm, norm], rel=1e-4)


OFFLOADS = {
    "host": (2, {"offload_optimizer": {"device": "cpu"}}),
    "disk": (3, {"offload_optimizer": {"device": "nvme"}, "offload_param": {"device": "nvme"}}),
    "disk_at_stage_1": (1, {"offload_optimizer": {"device": "nvme"}}),
    "super_offload": (3, {"offload_optimizer": {"device": "cpu", "super_offload": True}}),
    "zenflow": (
        2,
        {
            "offload_optimizer": {"device": "cpu"},
            "zenflow": {
                "topk_ratio": 1.0,
                "select_strategy": "step",
                "select_interval": 2,
                "update_interval": 2,
            },
        },
    ),
}


def offloaded(name):
    stage, zero = OFFLOADS[name]
    path = {"nvme_path": str(shared_folder("swap"))}
    shared_folder("swap").mkdir(exist_ok=True)
    return stage, {key: keys | path if keys.get("device") == "nvme" else keys for key, keys in zero.items()}


@pytest.mark.few_ranks
@pytest.mark.parametrize("name", OFFLOADS)
@pytest.mark.parametrize("model", [Awkward, TwoPasses])
def test_offload(model, name):
    stage, zero = offloaded(name)
    compare(model, stage, zero=zero, accumulate=2, steps=4)
