"""zero.Init, gathering, the safe_ helpers, checkpoints, and what an engine refuses."""

import argparse
import copy
import gc
import io
import json
import weakref
from pathlib import Path

import make_deepspeed_checkpoints as made
import pytest
import torch
import torch.distributed as dist
from compare import (
    STAGES,
    WIDTH,
    Block,
    Mlp,
    adamw,
    assert_same_weights,
    build,
    compare,
    config_of,
    engine_backward,
    plain_gradients,
    rows,
    shared_folder,
    start,
    train,
    train_plainly,
    weights_of,
)
from model_cases import Awkward, Convolutions, offloaded
from models import Llama, LlamaForCausalLM, with_lora
from optimizer_cases import RULES, halving, in_groups
from safetensors.torch import load_file
from shoal.zero import GatheredParameters, Init
from torch import nn

import shoal
from shoal import _world, utils

exactly = {"rtol": 0, "atol": 0}
sharded = pytest.mark.skipif(dist.get_world_size() == 1, reason="one rank releases nothing")


class Reinitialized(Awkward):
    def __init__(self):
        super().__init__()
        self.blocks[4] = copy.deepcopy(self.blocks[0])
        self.apply(lambda module: isinstance(module, nn.Linear) and nn.init.orthogonal_(module.weight))
        self.first.bias.data[2:].zero_()


@pytest.mark.few_ranks
@pytest.mark.parametrize("stage", [1, 3])
def test_init_builds_rank_zeros_model(stage):
    plain = build(Reinitialized)
    with Init(), Init():
        model = build(Reinitialized, dist.get_rank())
    assert model.blocks[4].up.weight.ds_shape == (11, WIDTH)
    expected = train_plainly(plain, adamw(plain), 2)
    engine = shoal.initialize(model=model, optimizer=adamw(model), config=config_of(stage))[0]
    assert train(engine, 2) == pytest.approx(expected, rel=1e-4)
    assert_same_weights(engine, plain)


def test_data_that_is_assigned_after_init_is_kept():
    with Init():
        model = build(Mlp)
    model.last.bias.data, model.first.bias.data = torch.ones(5), torch.ones(WIDTH)
    with GatheredParameters(model.first.bias):
        assert torch.equal(model.first.bias, torch.ones(WIDTH))
    engine = shoal.initialize(model=model, optimizer=adamw(model), config=config_of(3))[0]
    assert torch.equal(weights_of(engine)["last.bias"], torch.ones(5))


def test_a_model_built_under_init_can_be_cast():
    with Init():
        model = build(Mlp)
    with GatheredParameters(model.bfloat16().parameters()):
        torch.testing.assert_close(model.state_dict(), build(Mlp).bfloat16().state_dict(), **exactly)
    with GatheredParameters(model.parameters(), modifier_rank=0):
        model.float()
    assert torch.equal(
        utils.safe_get_full_fp32_param(model.last.bias), build(Mlp).bfloat16().last.bias.float()
    )


def is_released(parameter):
    try:
        parameter.sum()
    except RuntimeError as error:
        assert "zero.GatheredParameters" in str(error)
        return True
    return False


@sharded
def test_init_releases_as_it_goes():
    with Init(config_dict_or_path={"bf16": {"enabled": True}, "train_batch_size": "auto"}):
        layers = [nn.Linear(3, 3) for _ in range(10)]
        with pytest.raises(RuntimeError, match="released"):
            layers[0].weight.data_ptr()
    assert all(is_released(layer.weight) and layer.weight.dtype == torch.bfloat16 for layer in layers)
    Init(module=(model := Mlp()))
    assert all(map(is_released, model.parameters()))


def test_lora_on_a_model_built_under_init():
    def adapted():
        with Init():
            model = Llama()
        return with_lora(model)

    engine, plain = start(adapted, 3), build(lambda: with_lora(Llama()))
    assert train(engine, 2) == pytest.approx(train_plainly(plain, adamw(plain), 2), rel=1e-4)


@sharded
def test_released_weights_raise_and_never_look_empty():
    engine = start(Mlp, 3)
    train(engine, 1)
    assert all(map(is_released, engine.parameters()))
    state = engine.module.state_dict()
    assert state["last.weight"].shape == (5, WIDTH)
    for use in (
        lambda: torch.save(state, io.BytesIO()),
        state["last.bias"].numpy,
        state["last.bias"].tolist,
        lambda: copy.deepcopy(engine.module),
    ):
        with pytest.raises(RuntimeError, match=r"zero\.GatheredParameters"):
            use()


@sharded
@pytest.mark.parametrize("change", ["step", "gathered", "set", "load", "copy", "drop"])
def test_state_dict_gives_consolidated_copies_only_while_they_are_current(change):
    engine = start(Mlp, 3)
    engine.save_checkpoint(folder := shared_folder(f"consolidated-{change}"))
    train(engine, 1)
    weight, is_first = engine.last.weight, dist.get_rank() == 0
    expected, whole = utils.safe_get_full_fp32_param(weight), engine._consolidated_16bit_state_dict()
    assert not is_first or torch.equal(engine.state_dict()["module.last.weight"], expected)
    if change == "step":
        train(engine, 1)
    elif change == "gathered":
        with GatheredParameters(weight, modifier_rank=0):
            weight.data.zero_()
    elif change == "set":
        utils.safe_set_full_fp32_param(weight, 2 * expected)
    elif change == "load":
        engine.load_checkpoint(folder)
    elif is_first:
        whole["last.weight"].zero_() if change == "copy" else whole.clear()
    with pytest.raises(RuntimeError, match=r"zero\.GatheredParameters"):
        engine.module.state_dict()["last.weight"].tolist()


@sharded
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_only_the_block_at_hand_and_the_next_are_whole(reentrant):
    model, seen = Llama(), []
    if reentrant is not None:
        model.activation_checkpointing_enable({"use_reentrant": reentrant})
    engine = shoal.initialize(model=model, optimizer=adamw(model), config=config_of(3))[0]

    def look(*_):
        seen.append(
            [
                i
                for i, layer in enumerate(model.model.layers)
                if not is_released(layer.input_layernorm.weight.detach())
            ]
        )

    def watch(module, inputs, output):
        look()
        if output.requires_grad:
            output.register_hook(look)

    for layer in model.model.layers:
        layer.self_attn.q_proj.register_forward_hook(watch)
    train(engine, 1)
    assert seen[:3] == [[0, 1], [1, 2], [2]]
    assert max(map(len, seen)) == 2 and seen[-1] == [0]


@pytest.mark.few_ranks
@pytest.mark.parametrize("engine_first", [False, True])
def test_gathered_edits_are_kept_from_the_modifier(engine_first):
    last = dist.get_world_size() - 1
    with Init():
        model = build(Mlp)
    if engine_first:
        shoal.initialize(model=model, optimizer=adamw(model), config=config_of(3))
    weight = model.blocks[1].up.weight
    with GatheredParameters([weight, model.last.bias], modifier_rank=last), GatheredParameters(weight):
        assert weight.ds_status == shoal.zero.ZeroParamStatus.AVAILABLE
        weight.data[0] = dist.get_rank() + 1
    expected = build(Mlp).blocks[1].up.weight.detach()
    expected[0] = last + 1
    with GatheredParameters(weight):
        kept = weight.detach()
    assert torch.equal(kept, expected) and torch.equal(utils.safe_get_full_fp32_param(weight), expected)


@pytest.mark.parametrize("stage", [2, 3])
def test_edits_reach_the_masters_and_leave_the_rest_precise(stage):
    engine = start(Mlp, stage, lambda model: torch.optim.SGD(model.parameters(), 0), bf16={"enabled": True})
    with GatheredParameters(engine.parameters(), modifier_rank=0), torch.no_grad():
        engine.last.weight[0] = 2
        engine.last.bias.data = torch.ones(5, dtype=torch.bfloat16)
    train(engine, 1)
    expected = build(Mlp).last.weight.detach()
    expected[0] = 2
    assert torch.equal(weights_of(engine)["last.weight"], expected)
    assert torch.equal(weights_of(engine)["last.bias"], torch.ones(5))


@pytest.mark.few_ranks
@pytest.mark.parametrize("stage", STAGES)
def test_safe_helpers(stage):
    engine, plain = start(Mlp, stage), build(Mlp)
    weight, twin, optimizer = engine.blocks[1].up.weight, plain.blocks[1].up.weight, adamw(plain)
    assert utils.safe_get_full_grad(weight) is None
    for step in range(2):
        plain_gradients(plain, step)
        engine_backward(engine, 100 * step + dist.get_rank())
        torch.testing.assert_close(utils.safe_get_full_grad(weight), twin.grad)
        utils.safe_set_full_grad(weight, twin.grad.mul_(3))
        utils.safe_set_local_grad(weight, utils.safe_get_local_grad(weight) + 0.1)
        twin.grad += 0.1
        nn.utils.clip_grad_norm_(plain.parameters(), 0.7)
        engine.step()
        optimizer.step()
        mean = optimizer.state[twin]["exp_avg"]
        torch.testing.assert_close(utils.safe_get_full_optimizer_state(weight, "exp_avg"), mean)
        utils.safe_set_full_optimizer_state(weight, mean.neg_(), "exp_avg")
        utils.safe_set_full_fp32_param(weight, twin.data.mul_(0.5))
        assert_same_weights(engine, plain)
    with pytest.raises(ValueError, match="exp_avg, exp_avg_sq"):
        utils.safe_get_full_optimizer_state(weight, "momentum")


@pytest.mark.few_ranks
@pytest.mark.parametrize(
    ("rule", "first", "second"),
    [("adam", 3, 3), ("adam", 1, "disk"), ("nadam", 3, 0), ("adam", "zenflow", "zenflow")],
)
def test_a_checkpoint_resumes_under_any_stage(rule, first, second):
    def engine_at(layout):
        stage, zero = offloaded(layout) if isinstance(layout, str) else (layout, None)
        optimizer = in_groups(torch.optim.AdamW if layout == "zenflow" else RULES[rule])
        return start(Awkward, stage, optimizer, halving, accumulate=2, zero=zero)

    folder, engine = shared_folder(f"{rule}-{first}-{second}"), engine_at(first)
    assert engine.load_checkpoint(folder) == (None, None)
    train(engine, 3)
    assert engine.save_checkpoint(folder, client_state={"args": argparse.Namespace(epoch=4)})
    expected = train(engine, 2)
    resumed = engine_at(second)
    path, client_state = resumed.load_checkpoint(folder)
    assert (path, client_state["args"].epoch, resumed.global_steps) == (str(folder / "global_step3"), 4, 3)
    assert train(resumed, 2) == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(weights_of(resumed), weights_of(engine), **exactly if first == second else {})


def delaying(optimizer=adamw):
    """ZenFlow, whose worker has new masters ready from the second step on."""
    stage, zero = offloaded("zenflow")
    zenflow = zero["zenflow"] | {"topk_ratio": 0.3, "select_interval": 50, "overlap_step": True}
    return start(Mlp, stage, optimizer, zero=zero | {"zenflow": zenflow})


def test_zenflow_resumes_in_mid_interval_and_under_another_rule():
    folder, engine = shared_folder("delayed"), delaying()
    train(engine, 3)
    engine.save_checkpoint(folder)
    saved = weights_of(engine)
    resumed, other = delaying(), delaying(lambda model: torch.optim.Adam(model.parameters(), 0))
    resumed.load_checkpoint(folder)
    assert train(resumed, 3) == train(engine, 3)
    torch.testing.assert_close(weights_of(resumed), weights_of(engine), **exactly)
    other.load_checkpoint(folder)
    other.optimizer.param_groups[0]["lr"] = 0
    train(other, 3)
    torch.testing.assert_close(weights_of(other), saved, **exactly)


@pytest.mark.few_ranks
@pytest.mark.parametrize(("stage", "overlap"), [(2, False), (2, True), (3, True)])
def test_zenflows_pending_update_is_in_whatever_is_saved(stage, overlap):
    """After one step, the mean gradient is the only one, so the whole update is plain AdamW's."""
    zenflow = {"select_strategy": "step", "select_interval": 9, "update_interval": 4, "overlap_step": overlap}
    zero = {"zenflow": zenflow, "stage3_gather_16bit_weights_on_model_save": True}
    engine, plain = compare(Mlp, stage, zero=zero, steps=1)
    folder = shared_folder(f"pending-{stage}-{overlap}")
    engine.save_16bit_model(folder)
    engine.save_checkpoint(folder)
    loaded = start(Mlp, 0)
    loaded.load_checkpoint(folder, load_module_only=True)
    states = [torch.load(folder / "pytorch_model.bin"), loaded.module.state_dict()]
    if stage < 3:
        states.append(engine.module.state_dict())
    for state in states:
        torch.testing.assert_close(state, plain.state_dict(), rtol=0, atol=2e-5)


@sharded
def test_one_rank_alone_cannot_take_a_state_dict_that_lacks_zenflows_update(monkeypatch):
    monkeypatch.setattr(_world, "PATIENCE_SECONDS", 0.05)
    engine = delaying()
    train(engine, 1)
    if dist.get_rank() == 0:
        with pytest.raises(ValueError, match=r"state_dict\(\).*apply_pending_updates"):
            engine.module.state_dict()
    dist.barrier()
    engine.apply_pending_updates()
    assert dist.get_rank() > 0 or engine.module.state_dict()


def test_zenflows_pending_update_is_applied_when_the_schedule_ends():
    def one_step(optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step < 1)

    zenflow = {"select_strategy": "step", "select_interval": 9, "update_interval": 4}
    engine, plain = compare(Mlp, 2, scheduler=one_step, zero={"zenflow": zenflow}, steps=1)
    torch.testing.assert_close(list(engine.module.parameters()), list(plain.parameters()), rtol=0, atol=2e-5)


def test_unknown_keys_of_the_sections_that_python_reads_are_refused():
    with pytest.raises(ValueError, match=r"scheduler\.parms"):
        shoal.initialize(model=build(Mlp), config=config_of(0, scheduler={"type": "WarmupLR", "parms": {}}))


@pytest.mark.parametrize(
    "edit", [utils.safe_set_full_fp32_param, lambda weight, values: weight.data.copy_(values)]
)
def test_zenflows_waiting_update_does_not_undo_an_edit(edit):
    engine = delaying()
    train(engine, 3)
    edit(engine.last.weight, torch.ones(5, WIDTH))
    engine.optimizer.param_groups[0]["lr"] = 0
    train(engine, 3)
    assert torch.equal(weights_of(engine)["last.weight"], torch.ones(5, WIDTH))


def test_saved_models_have_buffers_and_tied_names():
    for model in (Convolutions, Llama):
        folder = shared_folder(model.__name__)
        engine = start(model, 3, zero={"stage3_gather_16bit_weights_on_model_save": True})
        train(engine, 1)
        assert engine.save_16bit_model(folder) and engine.save_checkpoint(folder, "best")
        plain, other = build(model), start(model, 1)
        plain.load_state_dict(torch.load(folder / "pytorch_model.bin"))
        assert_same_weights(engine, plain, 0)
        other.load_checkpoint(folder, load_module_only=True)
        torch.testing.assert_close(other.module.state_dict(), plain.state_dict(), **exactly)
        assert other.global_steps == 0
    assert not start(Mlp, 3).save_16bit_model(shared_folder("refused"))


def test_saving_under_a_tag_again_keeps_the_users_files_and_a_kill_hides_nothing():
    folder, engine = shared_folder("again"), start(Mlp, 2)
    engine.save_checkpoint(folder, "best")
    if dist.get_rank() == 0:
        (folder / "best" / "notes.txt").write_text("mine")
    train(engine, 1)
    engine.save_checkpoint(folder, "best")
    if dist.get_rank() == 0:
        (folder / "best").rename(folder / ".shoal-spare-best")  # As between the two renames on NFS.
    other = start(Mlp, 1)
    other.load_checkpoint(folder)
    assert other.global_steps == 1 and (folder / "best" / "notes.txt").read_text() == "mine"


class Unsafe:
    def __reduce__(self):
        return print, ()


def test_checkpoints_that_do_not_fit_are_refused():
    folder, engine = shared_folder("misfit"), start(Mlp, 2)
    engine.save_checkpoint(folder, "code", client_state={"x": Unsafe()})
    engine.save_checkpoint(folder)
    with pytest.raises(ValueError, match="add_safe_globals"):
        engine.load_checkpoint(folder, "code")
    with pytest.raises(ValueError, match=r"has no tensor unused\.weight"):
        start(Awkward, 2).load_checkpoint(folder)
    with pytest.raises(ValueError, match="no checkpoint"):
        engine.load_checkpoint(folder, "missing")
    with pytest.raises(ValueError, match="is not a checkpoint"):
        engine.save_checkpoint(folder.parent, folder.name)
    lookalike = folder / "checkpoints" / "step-1"
    lookalike.mkdir(parents=True, exist_ok=True)
    (lookalike / "hidden_states.pt").touch()
    with pytest.raises(ValueError, match="is not a checkpoint"):
        engine.save_checkpoint(lookalike.parent, lookalike.name)
    dist.barrier()
    if dist.get_rank() == 0:
        (folder / "global_step0" / "client.pt").write_bytes(b"")
    dist.barrier()
    with pytest.raises(ValueError, match=r"damaged.*client\.pt"):
        engine.load_checkpoint(folder)


def test_another_rules_checkpoint_clears_the_state_of_an_engine_that_has_trained():
    folder, trained, fresh = shared_folder("other_rule"), start(Mlp, 2), start(Mlp, 2)
    start(Mlp, 2, lambda model: torch.optim.SGD(model.parameters(), 0.1)).save_checkpoint(folder)
    train(trained, 2)
    trained.load_checkpoint(folder)
    assert train(trained, 2) == train(fresh, 2)


def test_a_checkpoint_of_the_first_release_loads():
    """The fixture is never regenerated. It was saved after two steps of this engine."""
    saves = Path(__file__).parents[1] / "release_0_1" / "engine"
    keys = {
        "optimizer": {"type": "AdamW", "params": {"lr": 0.1}},
        "scheduler": {"type": "StepLR", "params": {"step_size": 1, "gamma": 0.5}},
    }
    model = nn.Sequential(nn.Linear(3, 2), nn.BatchNorm1d(2))
    engine = shoal.initialize(model=model, config=config_of(3, **keys))[0]
    folder, client_state = engine.load_checkpoint(saves)
    assert (client_state["epoch"], engine.global_steps, engine.global_samples) == (7, 2, 8)
    assert (engine.get_lr(), engine.lr_scheduler.last_epoch, model[1].num_batches_tracked) == ([0.025], 2, 2)
    weights, state = (load_file(f"{folder}/{stem}.safetensors") for stem in ("model", "optimizer"))
    torch.testing.assert_close(weights_of(engine), weights, check_device=False, **exactly)
    moment = utils.safe_get_full_optimizer_state(model[0].weight, "exp_avg")
    assert torch.equal(moment.cpu(), state["0.weight.exp_avg"].cpu())


def deepspeeds_engine(case, stage):
    model = LlamaForCausalLM.from_pretrained(made.MODEL)
    model.get_parameter(made.FROZEN).requires_grad_(not case.frozen)
    groups = [
        {"params": [p for p in model.parameters() if p.dim() in dims]}
        for dims in ([[2], [1]] if case.two_groups else [[1, 2]])
    ]
    return shoal.initialize(
        model=model, optimizer=torch.optim.AdamW(groups), config=config_of(stage, **case.precision)
    )[0]


@pytest.mark.few_ranks
@pytest.mark.parametrize(("name", "stage"), [("stage3_bf16", 2), ("stage2_fp16", 3)])
def test_deepspeeds_checkpoints_load(name, stage):
    engine, expected = (
        deepspeeds_engine(made.CASES[name], stage),
        load_file(made.FOLDER / name / "expected.safetensors"),
    )
    engine.load_checkpoint(made.FOLDER / name)
    assert (engine.global_steps, engine.get_lr()[0]) == (made.STEPS, made.ADAMW["lr"])
    for key, parameter in engine.module.named_parameters():
        if parameter.requires_grad:
            assert torch.equal(utils.safe_get_full_fp32_param(parameter), expected[key])
            assert torch.equal(
                utils.safe_get_full_optimizer_state(parameter, "exp_avg_sq"), expected[f"{key}.exp_avg_sq"]
            )
    alone = deepspeeds_engine(made.CASES[name], stage)
    alone.load_checkpoint(made.FOLDER / name, load_module_only=True)
    got, wanted = (one._consolidated_16bit_state_dict() for one in (alone, engine))
    torch.testing.assert_close(got, wanted, **exactly)


def test_the_optimizers_own_state_dict():
    engine, other = (start(Mlp, 3, in_groups(RULES["nadam"])) for _ in range(2))
    train(engine, 2)
    other.optimizer.load_state_dict(engine.optimizer.state_dict())
    for parameter, values in zip(other.parameters(), weights_of(engine).values(), strict=True):
        utils.safe_set_full_fp32_param(parameter, values)
    other.global_steps = 2
    assert train(other, 2) == train(engine, 2)


@pytest.mark.parametrize("stage", [1, 3])
def test_a_model_outlives_its_engine(stage):
    first, plain = compare(Mlp, stage)
    model = first.module
    second = shoal.initialize(model=model, optimizer=adamw(model), config=config_of(stage))[0]
    with pytest.raises(ValueError, match="destroyed"):
        first.step()
    assert train(second, 2) == pytest.approx(train_plainly(plain, adamw(plain), 2), rel=1e-4)
    second.destroy()
    with GatheredParameters(model.parameters()):
        torch.testing.assert_close(model(rows(0)), plain(rows(0)))


def test_a_dropped_engine_is_freed_and_a_copy_is_a_plain_model():
    engine = start(Mlp, 2, in_groups(RULES["nadam"]))
    train(engine, 1)
    twin, native = copy.deepcopy(engine.module), weakref.ref(engine._native)
    loss = engine.loss(engine, 0)
    assert twin.loss(twin, 0) == loss
    del engine
    gc.collect()
    assert native() is None
    loss.backward()
    twin.loss(twin, 0).backward()
    assert twin.blocks[0].up.weight.grad is not None


def test_initialize_reads_a_file_and_makes_a_loader_and_a_schedule():
    path = shared_folder(f"config-{dist.get_rank()}.json")
    keys = {
        "optimizer": {"type": "SGD", "params": {"lr": 0.1}},
        "scheduler": {"type": "StepLR", "params": {"step_size": 1}},
    }
    path.write_text("// A comment\n" + json.dumps(config_of(1, 2, **keys)), encoding="utf-16")
    args = shoal.add_config_arguments(argparse.ArgumentParser()).parse_args(["--deepspeed_config", str(path)])
    data = torch.arange(6.0 * dist.get_world_size())[:, None].expand(-1, WIDTH)
    engine, optimizer, loader, scheduler = shoal.initialize(args, Mlp(), training_data=data)
    seen = []
    for batch in loader:
        loss = engine(batch).mean()
        assert engine.backward(loss) == loss / 2
        engine.step()
        seen += batch[:, 0].tolist()
    everyones = [None] * dist.get_world_size()
    dist.all_gather_object(everyones, seen)
    assert sorted(row for part in everyones for row in part) == data[:, 0].tolist()
    assert (engine.global_steps, engine.micro_steps, engine.global_samples) == (1, 2, len(data))
    assert (
        scheduler.get_last_lr()
        == engine.get_lr()
        == [optimizer.param_groups[0]["lr"]]
        == [pytest.approx(0.01)]
    )


def test_a_compiled_model():
    engine, plain = start(Mlp, 3), build(Mlp)
    engine.compile(backend="aot_eager")
    assert train(engine, 2) == pytest.approx(train_plainly(plain, adamw(plain), 2), rel=1e-4)


def test_a_failed_forward_leaves_the_engine_usable():
    def backward(engine, key):
        with pytest.raises(RuntimeError, match="shapes"):
            engine.blocks[1](rows(0, 3, 2))
        engine_backward(engine, key)

    compare(Mlp, 3, backward=backward)


def test_mistakes_are_named():
    def tied_by_data():
        model = Mlp()
        model.blocks[0].up.weight.data = model.blocks[1].up.weight.data
        return model

    for words, mistake in {
        "share memory": lambda: start(tied_by_data, 1),
        "has no values yet": lambda: start(lambda: Mlp().to("meta"), 1),
        "float64": lambda: start(lambda: Mlp().double(), 1),
        "none of the model's": lambda: start(Mlp, 1, lambda _: adamw(Block())),
        "needs one config": lambda: shoal.initialize(model=Mlp()),
        "train_batch_size": lambda: start(Mlp, 1, train_batch_size=1000),
        "stage 0 or 1": lambda: start(Mlp, 2).no_sync().__enter__(),
        "another engine": lambda: shoal.initialize(
            model=(whole := start(Mlp, 1)).blocks[0], config=whole.config
        ),
    }.items():
        with pytest.raises(ValueError, match=words):
            mistake()
