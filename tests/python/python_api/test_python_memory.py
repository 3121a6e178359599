"""What training from Python keeps in memory. Leaving things out must not change a bit of the results."""

import copy
import ctypes.util
import os
import subprocess
import sys

import peft
import pytest
import reference
import torch
import transformers
from conftest import ROOT
from shoal._kernels import loss, recompute
from tiny_models import tiny_model

from shoal import _kernels

IDS = torch.arange(33).view(3, 11)


def llama(dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny_model("llama_tied"), dtype=dtype).train()


def family(model_type, dtype, **settings):
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(model_type, **sizes, **heads, **settings)
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def with_lora(model):
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, config)


@pytest.fixture
def twins(monkeypatch):
    """Makes two tuned copies of a model. The first saves all that autograd would, and has the stock loss."""
    monkeypatch.setenv("SHOAL_TUNED_LAYERS", "1")

    def make(model):
        plain, lean = copy.deepcopy(model), copy.deepcopy(model)
        with monkeypatch.context() as without:
            without.setattr(recompute, "is_in_one_unit", lambda layer: False)
            without.setattr(loss, "is_stock", lambda model: False)
            _kernels.install(plain)
        _kernels.install(lean)
        return plain, lean

    return make


def gradients(value, model, **options):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.autograd.grad(value, trained, materialize_grads=True, **options)


def once(model):
    value = model(IDS, labels=IDS).loss
    return value, gradients(value * 0.3, model)


def twice(model):
    value = model(IDS, labels=IDS).loss
    return gradients(value, model, retain_graph=True), gradients(value, model)


def second_derivative(model):
    value = model(IDS, labels=IDS).loss
    return gradients(
        value + sum(one.square().sum() for one in gradients(value, model, create_graph=True)), model
    )


def summed_over_some_tokens(model):
    value = model(IDS, labels=IDS.where(IDS % 3 > 0, -100), num_items_in_batch=50).loss
    return value, gradients(value, model)


def with_logits_changed_in_place(model):
    output = model(IDS, labels=IDS)
    return gradients(output.loss + output.logits.div_(2).square().mean(), model)


def under_autocast(model):
    with torch.autocast("cpu", torch.bfloat16):
        value = model(IDS, labels=IDS).loss
    return value, gradients(value, model)


def under_checkpointing(model):
    model.activation_checkpointing_enable({"use_reentrant": False})
    return once(model)


def with_a_hook_that_edits_data(model):
    def clamp(module, inputs, output):
        output.data.clamp_(-0.5, 0.5)

    model.model.layers[0].input_layernorm.register_forward_hook(clamp)
    return once(model)


@pytest.mark.parametrize(
    "use",
    [
        twice,
        summed_over_some_tokens,
        with_logits_changed_in_place,
        under_autocast,
        under_checkpointing,
        with_a_hook_that_edits_data,
    ],
)
def test_every_use_gives_the_same_bits(twins, monkeypatch, use):
    monkeypatch.setattr(loss, "_CHUNK_ELEMENTS", 1)
    torch.testing.assert_close(*map(use, twins(llama())), rtol=0, atol=0)


def test_a_patched_decoder_layer_may_edit_data(twins, monkeypatch):
    def forward(layer, hidden, *_, **__):
        hidden = layer.input_layernorm(hidden)
        hidden.data.clamp_(-0.5, 0.5)
        return layer.mlp(hidden)

    models = twins(llama())
    monkeypatch.setattr(type(models[0].model.layers[0]), "forward", forward)
    torch.testing.assert_close(*map(once, models), rtol=0, atol=0)


def test_second_derivatives_agree(twins):
    torch.testing.assert_close(*map(second_derivative, twins(llama())))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("adapt", [copy.copy, with_lora], ids=["whole", "lora"])
@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"hidden_act": "gelu", "mlp_bias": True}),
        ("gemma2", {}),
        ("qwen3", {}),
        ("granitemoe", {"residual_multiplier": 0.22}),
    ],
)
def test_every_family_gives_the_same_bits(twins, model_type, settings, adapt, dtype):
    model = adapt(family(model_type, dtype, **settings))
    torch.testing.assert_close(*map(once, twins(model)), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["gemma2", "smollm3"])
def test_tuned_layers_keep_caps_zero_centered_norms_and_missing_rope(twins, name):
    stock = reference.load(tiny_model(name))
    torch.testing.assert_close(once(twins(stock)[1]), once(stock))


def test_a_loss_of_the_users_own_stays():
    model = llama()
    model.loss_function = lambda logits, **_: logits.sum()
    _kernels.install(model)
    output = model(IDS, labels=IDS)
    assert output.loss == output.logits.sum()


def peak_bytes(work):
    with torch.profiler.profile(profile_memory=True) as seen:
        work()
    events = sorted(seen.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return int(
        torch.tensor([event.nbytes() for event in events if event.name() == "[memory]"]).cumsum(0).max()
    )


def test_layers_keep_no_result_of_a_norm_or_a_gate(twins):
    models = twins(family("llama", torch.float32))
    rows = torch.zeros(4, 64, dtype=torch.int64)
    kept = []
    for model in models:
        with torch.profiler.profile(profile_memory=True) as seen:
            output = model.model(rows, use_cache=False)
        kept.append(sum(event.self_cpu_memory_usage for event in seen.events()))
        del output
    config = models[0].config
    # Two norms, before and after their weights, and the gate's activation and product.
    per_token = 4 * config.hidden_size + 2 * config.intermediate_size
    assert kept[0] - kept[1] == 4 * per_token * rows.numel() * config.num_hidden_layers


def test_the_loss_needs_one_more_tensor_like_the_logits(twins, monkeypatch):
    logits, labels = torch.randn(1, 256, 2**14, requires_grad=True), torch.zeros(1, 256, dtype=torch.int64)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)  # Each has a chunk of its own.
    plain, lean = (
        peak_bytes(
            lambda model=model: torch.autograd.grad(model.loss_function(logits, labels, 2**14), logits)
        )
        for model in twins(llama())
    )
    assert plain >= 3 * logits.nbytes and lean < 1.3 * logits.nbytes


MALLOCS = list(filter(None, map(ctypes.util.find_library, ["c", "tcmalloc_minimal"])))
GROWTH = """
import torch, shoal
from shoal import _native
model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(256)))
shoal.init_distributed()
before = _native.resident_bytes()
engine = shoal.initialize(model=model, config={"train_batch_size": 1})
print((_native.resident_bytes() - before) / 2**28)
"""


@pytest.mark.parametrize("malloc", MALLOCS)
def test_the_first_weights_go_back_to_the_system(malloc):
    """The engine has its own copy of the 256 MiB. tcmalloc keeps what is freed, and glibc is told to."""
    keeping = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**40)}
    environment = os.environ | keeping | {"LD_PRELOAD": malloc, "PYTHONPATH": str(ROOT / "python")}
    assert float(subprocess.check_output([sys.executable, "-c", GROWTH], env=environment, timeout=300)) < 0.5
