"""Completions' log-probabilities for DPO, KTO and GRPO: with a prompt shared, repeated, and in generation."""

import json
import math
import os
import random
import subprocess

import peft
import pytest
import torch
from conftest import driver
from runs import ON_A_DEVICE, cases
from tiny_models import FAMILIES, VOCABULARY, open_model, tiny_adapter, tiny_model

_random = random.Random(0)


def tokens(count):
    return [_random.randrange(VOCABULARY) for _ in range(count)]


# The prompts are longer and shorter than the windows. One is too short to share, and one completion is empty.
GROUPS = [
    (tokens(23), [tokens(3), tokens(0), tokens(11)]),
    (tokens(1), [tokens(2), tokens(1)]),
    (tokens(6), [tokens(2)]),
    (tokens(2), [tokens(1), tokens(4)]),
]
WEIGHTS = [_random.uniform(-1, 1) for _, completions in GROUPS for ids in completions for _ in ids]
TEMPERATURE = 0.7
# The first group's last completion is the only sequence that is longer than 30 tokens.
DYNAMIC = {
    "max_position_embeddings": 30,
    "rope_parameters": {"rope_type": "dynamic", "rope_theta": 300.0, "factor": 3.0},
}
ADAPTERS = {
    "lora": ("qwen2", {}),
    "dora": ("llama_biased", {"use_dora": True}),
    "lora_bias": ("llama_biased", {"lora_bias": True}),
    "transposed": ("gpt2", {"fan_in_fan_out": True}),
    "experts": ("qwen3_moe", {"target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}),
    "tables": ("qwen2", {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}),
    "saved_head": ("qwen2", {"modules_to_save": ["lm_head"]}),
}


def case(name):
    if name in ADAPTERS:
        family, options = ADAPTERS[name]
        model = tiny_model(family)
        return {"model": str(model), "adapter": str(tiny_adapter(model, **options)), "checkpointing": True}
    return {"model": str(tiny_model("llama_tied", **DYNAMIC) if name == "dynamic" else tiny_model(name))}


def run(names, env=None, **options):
    common = {"groups": GROUPS, "weights": WEIGHTS, "temperature": TEMPERATURE} | options
    lines = "".join(json.dumps(case(name) | common) + "\n" for name in names)
    done = subprocess.run(
        [driver("completions_driver")],
        input=lines,
        capture_output=True,
        text=True,
        env=os.environ | (env or {}),
        timeout=300,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return dict(zip(names, map(json.loads, done.stdout.splitlines()), strict=True))


def assert_sharing_changes_nothing(name, result, tolerance):
    assert result["scored"] == result["shared"], name
    assert result["shared"] == pytest.approx(result["repeated"], rel=tolerance, abs=tolerance), name
    # A few gradients are zero but for rounding, as that of the keys' bias is.
    floor = max(result["norms"].values()) / 100
    for parameter, norm in result["norms"].items():
        assert result["differences"][parameter] < tolerance * max(norm, floor), (name, parameter)


def transformers_log_probs(model, groups=GROUPS):
    scores = []
    sequences = [(prompt, ids) for prompt, completions in groups for ids in completions if ids]
    for prompt, ids in sequences:
        logits = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1] / TEMPERATURE
        scores.append(logits.log_softmax(1)[range(len(ids)), ids])
    return torch.cat(scores)


@pytest.fixture(scope="module")
def results():
    return run([*FAMILIES, "dynamic", *ADAPTERS])


def test_sharing_a_prompt_changes_nothing(results):
    for name, result in results.items():
        assert_sharing_changes_nothing(name, result, 5e-5)


@pytest.mark.parametrize("lengths", [[100, 0, 156, 1, 256, 70], [3, 257]], ids=["one_pass", "two_passes"])
def test_long_completions_keep_their_weights_across_the_chunks_of_the_loss(lengths):
    prompt, completions = tokens(4), [tokens(length) for length in lengths]
    weights = torch.linspace(-1, 2, sum(lengths))
    model = open_model(tiny_model("llama_tied"))
    (transformers_log_probs(model, [(prompt, completions)]) * weights).sum().backward()
    expected = {name: parameter.grad.norm().item() for name, parameter in model.named_parameters()}
    for options, tolerance in (({}, 1e-4), ({"bf16": True, "as_sampled": True}, 0.03)):
        result = run(["llama_tied"], groups=[(prompt, completions)], weights=weights.tolist(), **options)
        assert result["llama_tied"]["norms"] == pytest.approx(expected, rel=tolerance)


def keys_of(name):
    keys = FAMILIES.get(name, {})
    return keys.get("text_config", keys)


def is_recurrent(name):
    return "linear_num_value_heads" in keys_of(name)


def test_only_recurrent_layers_and_the_routers_loss_prevent_sharing(results):
    for name in FAMILIES:
        assert results[name]["shares"] != (is_recurrent(name) or "output_router_logits" in keys_of(name)), (
            name
        )


def has_another_form(name):
    """Generation computes recurrent layers and latent attention in another way than training."""
    return is_recurrent(name) or "kv_lora_rank" in keys_of(name)


def test_training_gives_the_bits_of_generation(results):
    # Generation merges LoRA into the embedding and the head, and does not recompute its cache when dynamic
    # RoPE's frequencies change.
    close = {*filter(has_another_form, FAMILIES), "tables"}
    for name in close:
        assert results[name]["shared"] == pytest.approx(results[name]["generated"], abs=2e-4), name
    unequal = {name for name, result in results.items() if result["shared"] != result["generated"]}
    assert unequal - close == {"dynamic"}


@pytest.mark.parametrize("formats", [["bf16"], ["fp16"], ["int4"], ["bf16", "int4"]], ids="-".join)
def test_so_it_does_with_narrower_weights(results, formats):
    names = ["lora", "transposed", "experts", "saved_head", "dora"]
    if "int4" not in formats:
        names += [name for name in FAMILIES if not has_another_form(name)]
    options = dict.fromkeys(formats, True)
    rounded = run(names, as_sampled=True, **options)
    assert [name for name, result in rounded.items() if result["shared"] != result["generated"]] == []
    assert rounded["lora"]["shared"] != results["lora"]["shared"]
    # Backward ignores the roundings, so the gradients stay near those of ordinary training.
    ordinary = run(["lora"], **options)["lora"]
    assert rounded["lora"]["norms"] == pytest.approx(ordinary["norms"], rel=0.1)


@pytest.mark.parametrize(
    "name",
    cases(
        ["gemma2", "falcon_alibi", "dynamic", *ADAPTERS],
        ["gemma2", "dynamic", "experts", "tables", "saved_head"],
    ),
)
def test_they_match_transformers(results, name):
    folders, result = case(name), results[name]
    model = open_model(folders["model"], attn_implementation="eager", experts_implementation="eager")
    if name in ADAPTERS:
        with torch.no_grad():
            base = pytest.approx(transformers_log_probs(model).tolist(), abs=1e-4)
        assert result.get("base") == (None if name == "saved_head" else base)
        model = peft.PeftModel.from_pretrained(model, folders["adapter"], is_trainable=True)
    expected = transformers_log_probs(model)
    assert result["shared"] == pytest.approx(expected.tolist(), abs=1e-4)
    expected.backward(torch.tensor(WEIGHTS))
    norms = [parameter.grad.norm().item() for parameter in model.parameters() if parameter.grad is not None]
    assert math.hypot(*result["norms"].values()) == pytest.approx(math.hypot(*norms), rel=1e-4)


@pytest.mark.parametrize("env", [{"SHOAL_KERNELS": "plain"}, ON_A_DEVICE], ids=["plain", "device"])
def test_the_other_forms_of_attention_share_too(results, env):
    for name, result in run(["llama_tied", "gemma2", "falcon_alibi", "experts"], env).items():
        assert_sharing_changes_nothing(name, result, 5e-5)
        assert result["shared"] == pytest.approx(results[name]["shared"], abs=1e-4), name


def test_flash_attention_shares_too():
    # Flash attention takes 16 bits, and heads whose size is a multiple of 8.
    model = tiny_model("ministral", head_dim=16)
    result = run(["ministral"], ON_A_DEVICE, bf16=True, model=str(model))["ministral"]
    assert_sharing_changes_nothing("ministral", result, 2**-5)
