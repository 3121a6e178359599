"""The parts of the Python API that need no engine."""

import copy
import json
import math
import sys
import types

import pytest
import reference_rules
import torch
import transformers
from shoal._engine import config as configs
from shoal.runtime import lr_schedules
from tiny_models import tiny_model
from torch import nn
from torch.autograd import forward_ad

import shoal
from shoal import _kernels, _native, monitor

ADAM = {"lr": 0.02, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.3}
LION = {"lr": 0.02, "betas": (0.8, 0.9), "weight_decay": 0.3}
ADAGRAD = {"lr": 0.02, "eps": 1e-3, "weight_decay": 0.3}
OPTIMIZERS = [
    (shoal.ops.adam.FusedAdam, {}, torch.optim.AdamW, ADAM),
    (shoal.ops.adam.FusedAdam, {"adam_w_mode": False}, torch.optim.Adam, ADAM),
    (shoal.ops.adam.DeepSpeedCPUAdam, {}, torch.optim.AdamW, ADAM),
    (shoal.ops.adam.DeepSpeedCPUAdam, {"adamw_mode": False}, torch.optim.Adam, ADAM),
    (shoal.ops.lion.FusedLion, {}, reference_rules.Lion, LION),
    (shoal.ops.lion.DeepSpeedCPULion, {}, reference_rules.Lion, LION),
    (shoal.ops.adagrad.DeepSpeedCPUAdagrad, {}, torch.optim.Adagrad, ADAGRAD),
    (shoal.ops.lamb.FusedLamb, {}, reference_rules.Lamb, ADAM | {"min_coeff": 0.1, "max_coeff": 1.4}),
]


@pytest.mark.parametrize(("kind", "flags", "reference", "settings"), OPTIMIZERS)
def test_optimizers_match_their_references(kind, flags, reference, settings):
    torch.manual_seed(0)
    ours = [nn.Parameter(one) for one in (torch.randn(37), torch.randn(5, 19).t(), 3 * torch.randn(3))]
    theirs = copy.deepcopy(ours)

    def groups(weights):
        return [{"params": weights[:2]}, {"params": weights[2:], "lr": 0.05, "weight_decay": 0}]

    optimizers = [kind(groups(ours), **settings, **flags), reference(groups(theirs), **settings)]
    for _ in range(3):
        for own, other in zip(ours, theirs, strict=True):
            other.grad = torch.randn_like(other)
            own.grad = other.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.param_groups[0]["lr"] *= 0.5
        torch.testing.assert_close([one.grad for one in ours], [one.grad for one in theirs])
    torch.testing.assert_close(ours, theirs)


def test_a_narrow_parameter_keeps_fp32_state_through_a_reload():
    weight = nn.Parameter(torch.ones(5, dtype=torch.bfloat16))
    weight.grad = torch.full_like(weight, 0.3)
    first, second = (shoal.ops.adam.FusedAdam([weight], lr=0.25) for _ in range(2))
    first.step()
    second.load_state_dict(first.state_dict())
    assert weight.tolist() == [0.75] * 5
    torch.testing.assert_close(second.state[weight], first.state[weight], rtol=0, atol=0)


def test_optimizers_refuse_what_they_cannot_do():
    weight = nn.Parameter(torch.ones(2, dtype=torch.float64))
    weight.grad = weight.detach()
    with pytest.raises(ValueError, match="use float32"):
        shoal.ops.adam.FusedAdam([weight]).step()
    with pytest.raises(NotImplementedError, match="AMSGrad"):
        shoal.ops.adam.DeepSpeedCPUAdam([weight], amsgrad=True)


def optimizer_with(*groups):
    return torch.optim.AdamW([{"params": [nn.Parameter(torch.ones(1))], **group} for group in groups])


def half_cosine(progress):
    return (1 + math.cos(math.pi * progress)) / 2


LINEAR = {"warmup_num_steps": 2, "warmup_type": "linear", "total_num_steps": 4}
CYCLE = {"cycle_min_lr": 1, "cycle_max_lr": 3, "cycle_first_step_size": 2}


@pytest.mark.parametrize(
    ("name", "params", "rates"),
    [
        ("WarmupLR", {"warmup_num_steps": 10}, [0, 0, *(2 * math.log10(k) for k in (2, 3, 4, 5))]),
        ("WarmupDecayLR", LINEAR | {"warmup_min_lr": 1, "warmup_max_lr": 3}, [1, 1, 2, 3, 2, 1]),
        ("WarmupCosineLR", LINEAR | {"cos_min_ratio": 0}, [0, 0, 1, 2 * half_cosine(0.5), 0, 0]),
        ("OneCycle", CYCLE, [1, 2, 3, 2, 1, 1]),
        ("LRRangeTest", {"lr_range_test_min_lr": 1, "lr_range_test_step_size": 2}, [1, 1.5, 2, 2.5, 3, 3.5]),
        ("StepLR", {"step_size": 2, "gamma": 0.5}, [2, 2, 1, 1, 0.5, 0.5]),
    ],
)
@pytest.mark.filterwarnings("ignore:Detected call of")
def test_schedulers_set_the_rate_of_each_step(name, params, rates):
    optimizer = optimizer_with({"lr": 2})
    scheduler = lr_schedules.from_config(optimizer, name, params)
    for rate in rates:
        assert [optimizer.param_groups[0]["lr"]] == scheduler.get_last_lr() == pytest.approx([rate])
        resumed = lr_schedules.from_config(optimizer_with({"lr": 2}), name, params)
        resumed.load_state_dict(scheduler.state_dict())
        assert resumed.get_last_lr() == scheduler.get_last_lr()
        scheduler.step()


def test_schedulers_treat_each_group_on_its_own():
    listed = optimizer_with({}, {})
    lr_schedules.OneCycle(listed, [1, 10], [3, 30], cycle_first_step_size=2).step()
    assert [(group["lr"], *group["betas"]) for group in listed.param_groups] == [
        pytest.approx((rate, 0.85, 0.99)) for rate in (2, 20)
    ]
    muon = optimizer_with({"lr": 20, "use_muon": True}, {"lr": 2, "use_muon": False})
    assert lr_schedules.WarmupLR(muon, 1, 2).get_lr() == [10, 1]


@pytest.mark.parametrize(
    ("name", "params", "complaint"),
    [
        ("WarmLR", {}, "use one of"),
        ("WarmupLR", {"warmup_steps": 3}, "warmup_steps"),
        ("WarmupLR", {"warmup_num_steps": -1}, "warmup_num_steps"),
        ("WarmupLR", {"warmup_max_lr": [1, 2]}, "2 values for 1 groups"),
        ("WarmupCosineLR", {"total_num_steps": "auto"}, "give a number"),
    ],
)
def test_bad_schedules_are_refused(name, params, complaint):
    with pytest.raises(ValueError, match=complaint):
        lr_schedules.from_config(optimizer_with({}), name, params)


@pytest.fixture
def layers(monkeypatch):
    """One model twice: with ATen's products, and with Shoal's."""
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(7, 19), nn.ReLU(inplace=True), nn.Linear(19, 1, bias=False), nn.Tanh())
    tuned = copy.deepcopy(plain)
    monkeypatch.setenv("SHOAL_TUNED_LAYERS", "1")
    _kernels.install(tuned)
    return plain, copy.deepcopy(tuned)


def with_penalty(model, x):
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    return slope


def under_autocast(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        return model(x)


def with_a_tangent(model, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(model(forward_ad.make_dual(x, torch.ones_like(x)))).tangent


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def with_another_class(model, x):
    model[0].__class__ = Doubling
    return model(x)


@pytest.mark.parametrize("slow", [(), (torch.float32,)], ids=["atens_fp32", "shoals_fp32"])
@pytest.mark.parametrize("shape", [(7,), (3, 11, 7), (0, 7)], ids=str)
@pytest.mark.parametrize(
    "call",
    [
        nn.Module.__call__,
        with_penalty,
        shoal.checkpointing.checkpoint,
        under_autocast,
        with_a_tangent,
        with_another_class,
    ],
)
def test_tuned_linear_layers_match_atens(layers, monkeypatch, shape, call, slow):
    monkeypatch.setattr(_kernels.linear, "slow_dtypes", lambda: slow)
    x = torch.randn(*shape, 2)[..., 0].requires_grad_()
    results = []
    for model in layers:
        output = call(model, x)
        gradients = torch.autograd.grad(output.sum(), [x, *model.parameters()], materialize_grads=True)
        results.append([output, *gradients])
    torch.testing.assert_close(*results, **{"rtol": 0.02, "atol": 0.02} if call is under_autocast else {})


def test_tuned_linear_layers_have_a_switch_and_torchs_errors(layers, monkeypatch):
    plain, tuned = layers
    assert "Product" in tuned[0](torch.ones(2, 7)).grad_fn.name()
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        tuned(torch.ones(2, 8))
    monkeypatch.setenv("SHOAL_TUNED_LAYERS", "0")
    _kernels.install(plain)
    assert "Addmm" in plain[0](torch.ones(99, 7)).grad_fn.name()


@pytest.mark.parametrize("autocast", [False, True])
def test_attention_in_16_bits_is_computed_in_fp32(monkeypatch, autocast):
    exact = transformers.AutoModelForCausalLM.from_pretrained(tiny_model("llama_tied"), dtype=torch.bfloat16)
    tuned = copy.deepcopy(exact.float()).to(torch.float32 if autocast else torch.bfloat16)
    monkeypatch.setenv("SHOAL_TUNED_LAYERS", "1")
    _kernels.install(tuned)
    ids, mask = torch.arange(22).view(2, 11), torch.arange(11) < torch.tensor([[11], [7]])
    with (
        torch.autocast("cpu", torch.bfloat16, enabled=autocast),
        torch.profiler.profile(record_shapes=True) as seen,
    ):
        logits = tuned(ids, attention_mask=mask).logits
    calls = [event for event in seen.events() if event.name == "aten::scaled_dot_product_attention"]
    assert [call.input_dtypes[0] for call in calls] == ["float", "float"] and logits.dtype == torch.bfloat16
    expected = exact(ids, attention_mask=mask).logits
    assert (logits - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_causal_attention_matches_atens(monkeypatch, dtype, recompute):
    exact = transformers.AutoModelForCausalLM.from_pretrained(tiny_model("llama_tied"), dtype=dtype).float()
    tuned = copy.deepcopy(exact).to(dtype).train()
    monkeypatch.setenv("SHOAL_TUNED_LAYERS", "1")
    _kernels.install(tuned)
    if recompute:
        tuned.activation_checkpointing_enable({"use_reentrant": False})
    ids = torch.arange(33).view(3, 11)
    with torch.profiler.profile() as seen:
        tuned(ids, labels=ids).loss.backward()
    assert not [event.name for event in seen.events() if "scaled_dot_product" in event.name]
    exact(ids, labels=ids).loss.backward()
    for found, expected in zip(tuned.parameters(), exact.parameters(), strict=True):
        error = (found.grad - expected.grad).norm() / expected.grad.norm()
        assert error < (1e-5 if dtype == torch.float32 else 0.05)


def test_causal_attention_has_a_second_derivative():
    plain = transformers.AutoModelForCausalLM.from_pretrained(tiny_model("llama_tied"), dtype=torch.float32)
    tuned, ids, results = copy.deepcopy(plain), torch.arange(22).view(2, 11), []
    _kernels.install(tuned)
    for model in (plain, tuned):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            loss = model(ids, labels=ids).loss
        slopes = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
        penalty = sum(slope.square().sum() for slope in slopes)
        results.append(
            torch.cat([one.flatten() for one in torch.autograd.grad(penalty, [*model.parameters()])])
        )
    assert (results[1] - results[0]).norm() < 1e-5 * results[0].norm()


def test_a_misspelt_switch_is_refused():
    with pytest.raises(ValueError, match=r'torch_autocast\.enabled is "ture"'):
        configs.resolve({"torch_autocast": {"enabled": "ture"}}, 1, replaces_optimizer=False)


def test_checkpointing_calls_again_with_the_same_randomness(tmp_path):
    (tmp_path / "ds.json").write_text("{activation_checkpointing: {cpu_checkpointing: True,}} // lenient")
    shoal.checkpointing.configure(None, deepspeed_config=tmp_path / "ds.json")
    calls, x = [], torch.ones(99, requires_grad=True)
    output = shoal.checkpointing.checkpoint(lambda y: calls.append(1) or nn.functional.dropout(y), x)
    output.sum().backward()
    assert shoal.checkpointing.is_configured() and len(calls) == 2 and torch.equal(x.grad, output)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_config_is_read_as_windows_saves_it(tmp_path, encoding):
    keys = {"train_batch_size": 8, "csv_monitor": {"job_name": "Höhe 🐟"}}
    text = json.dumps(keys, indent=2, ensure_ascii=False)
    (tmp_path / "ds.json").write_text(text, encoding=encoding, newline="\r\n")
    assert configs.read(tmp_path / "ds.json") == keys


def test_the_keys_that_only_python_reads_are_read_as_the_others_are():
    def resolve(**keys):
        return configs.resolve(keys, 1, replaces_optimizer=False)

    off = resolve(torch_autocast={"enabled": "false"}, dataloader_drop_last="False")
    assert (off.autocast, off.drop_last) == (None, False)
    assert resolve(torch_autocast={"enabled": 1, "dtype": "torch.Half"}).autocast == torch.float16
    assert configs.half_dtype({"bf16": {"enabled": "true"}}) == torch.bfloat16
    sgd = torch.optim.SGD([torch.zeros(1)])
    assert isinstance(lr_schedules.from_config(sgd, "warmuplr", {}), lr_schedules.WarmupLR)
    for keys in ({"scheduler": "WarmupLR"}, {"torch_autocast": True}, {"wandb": True}):
        with pytest.raises(ValueError, match=f"{next(iter(keys))} is .* must be a section"):
            resolve(**keys)
    with pytest.raises(ValueError, match=r"torch_autocast\.dtype"):
        resolve(torch_autocast={"enabled": True, "dtype": "fp32"})


def test_monitors_write_files_and_report_to_wandb(tmp_path, monkeypatch):
    calls = []
    wandb = types.SimpleNamespace(__spec__=True, run=None, init=lambda **keys: calls.append(keys))
    wandb.log = lambda values, step: calls.append((values, step))
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    files = {"csv_monitor": {"enabled": True, "output_path": str(tmp_path), "job_name": "job"}}
    settings = _native.resolve_settings(json.dumps(files), 1)
    curves = monitor.from_config({"wandb": {"enabled": True, "team": "fish"}}, settings)
    curves.write_events([("Train/loss", torch.tensor(0.5), 8)])
    assert calls == [{"project": "deepspeed", "group": None, "entity": "fish"}, ({"Train/loss": 0.5}, 8)]
    assert (tmp_path / "job" / "Train_loss.csv").read_text().splitlines()[1] == "8,0.5"


def test_small_helpers():
    loader = shoal.utils.RepeatingLoader([1, 2])
    assert [next(loader) for _ in range(5)] == [1, 2, 1, 2, 1]
    with shoal.OnDevice(torch.bfloat16):
        weight, table = nn.Linear(3, 3).weight, torch.arange(3.0)
    assert (weight.is_meta, weight.dtype, table.tolist()) == (True, torch.bfloat16, [0, 1, 2])
    copied = shoal.checkpoint.utils.clone_tensors_for_torch_save({"a": [torch.zeros(99)[:2]]})
    assert copied["a"][0].untyped_storage().nbytes() == 8


def test_the_accelerator_places_tensors_and_counts_memory():
    device = shoal.get_accelerator()
    before = device.memory_allocated()
    tensor = torch.ones(2**24, device=device.current_device_name())
    device.synchronize()
    assert device.on_accelerator(tensor)
    assert before <= device.max_memory_allocated() < device.total_memory()
    assert device.max_memory_allocated() >= tensor.nbytes


def test_what_shoal_lacks_can_be_imported_and_says_so_when_used():
    from shoal.moe.layer import MoE
    from shoal.ops.op_builder import CPUAdamBuilder, QuantizerBuilder
    from shoal.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF

    assert CPUAdamBuilder().is_compatible() and CPUAdamBuilder().load()
    assert not QuantizerBuilder().is_compatible() and not isinstance(nn.Identity(), shoal.PipelineModule)
    uses = [
        MoE,
        UlyssesSPAttentionHF.register_with_transformers,
        shoal.PipelineModule,
        QuantizerBuilder().load,
    ]
    for use in uses:
        with pytest.raises(NotImplementedError, match="Shoal does not have"):
            use()


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"dtype": torch.int8}, "use fp32, fp16 or bf16"),
        ({"quant": {"enabled": True}}, "does not have quant"),
        ({"config": {"dtype": "fp32"}, "dtype": "half"}, "in the config"),
        ({}, "give the model's folder"),
        ({"checkpoint": "other.bin"}, "has no bias"),
        ({"checkpoint": "wider.bin"}, r"\[3, 2\] in the checkpoint"),
    ],
)
def test_init_inference_refuses(tmp_path, options, complaint):
    torch.save(nn.Linear(2, 2, bias=False).state_dict(), tmp_path / "other.bin")
    torch.save(nn.Linear(2, 3).state_dict(), tmp_path / "wider.bin")
    with pytest.raises((ValueError, NotImplementedError), match=complaint):
        shoal.init_inference(nn.Linear(2, 2, device="meta"), base_dir=tmp_path, **options)
