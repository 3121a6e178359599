"""What Gemma 3 and 4 have beyond the other families: tensors that cross layers, and many forms of config."""

import json
import subprocess

import pytest
import reference
import torch
import transformers
from conftest import SHOAL
from generations import random_ids
from reference import Job
from runs import (
    ON_A_DEVICE,
    ONE_PROCESS,
    Layout,
    assert_generates_as,
    assert_matches,
    assert_same_bits,
    shoal,
    train,
)
from safetensors.torch import save_file
from tiny_families.gemma import FULL, SLIDING
from tiny_models import copy_with_config, read_weights, tiny_adapter, tiny_model

from bench.generation import generate
from bench.parity.compare import compare

PROMPTS = [random_ids(length, seed=length) for length in (1, 7, 33, 70)]
RECOMPUTING = "--activation-checkpointing"
exhaustive = pytest.mark.exhaustive

# All of Gemma 4's options at once, which no published model has.
EVERYTHING = {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 3,
    "attention_bias": True,
    "enable_moe_block": True,
    "num_experts": 4,
    "top_k_experts": 3,
    "moe_intermediate_size": 13,
    "final_logit_softcapping": 3.7,
    "tie_word_embeddings": False,
}
# Only the first layer that shares its keys trains, so its gradient has to cross frozen layers.
ALL_BUT_ONE_OWNER = ("*embed*", "model.per_layer*", "*.layers.[02345].*", "model.norm*")
ALL_BUT_THE_TABLE = ("*embed_tokens.*", "model.per_layer*", "*.layers.*", "model.norm*")


@pytest.mark.parametrize(
    ("layout", "flags", "overrides", "freeze"),
    [
        pytest.param(Layout(3, 3), [RECOMPUTING], {}, (), id="recomputing"),
        pytest.param(Layout(1, 3, tensor=3), [], {}, (), id="copied-key-heads"),
        pytest.param(Layout(3, 2), [RECOMPUTING], {}, ALL_BUT_ONE_OWNER, id="owner", marks=exhaustive),
        pytest.param(Layout(3, 2), [], {}, ALL_BUT_THE_TABLE, id="table", marks=exhaustive),
        pytest.param(Layout(2, 2, True), [RECOMPUTING], EVERYTHING, (), id="everything", marks=exhaustive),
        pytest.param(Layout(3, 4, tensor=2), [RECOMPUTING], EVERYTHING, (), id="both-axes", marks=exhaustive),
    ],
)
def test_gradients_return_to_the_shared_keys_and_the_per_layer_table(
    tmp_path, layout, flags, overrides, freeze
):
    job = Job(tiny_model("gemma4_text", **overrides), steps=3, freeze=freeze)
    assert_matches(train(tmp_path, job, layout, *flags), reference.train(job))


@pytest.mark.parametrize(
    ("family", "targets"),
    [
        ("gemma4_text", "all-linear"),
        pytest.param("gemma4_text", ["k_proj"], marks=exhaustive),
        pytest.param("gemma4", r".*language_model.*\.(q_proj|k_proj|up_proj)", marks=exhaustive),
        pytest.param("gemma3", r".*language_model.*\.(q_proj|v_proj)", marks=exhaustive),
    ],
)
def test_lora_trains_and_generates(tmp_path, family, targets):
    base = tiny_model(family)
    job = Job(base, steps=2, adapter=tiny_adapter(base, target_modules=targets))
    trained = train(tmp_path, job, Layout(3, 2), RECOMPUTING)
    assert_matches(trained, reference.train(job))
    assert_generates_as(
        reference.load(base, trained.output), trained.output, PROMPTS, "--max-batch-tokens", 13
    )


def test_dropping_a_prompts_tokens_changes_no_bit():
    # With a budget of one token, every token that is wanted is the whole batch, and none is dropped.
    model, half = tiny_model("gemma4_text"), ("--dtype", "fp16")
    one_by_one = generate(model, PROMPTS[:3], 6, *half, "--max-batch-tokens", 1, "--threads", 1)
    assert generate(model, PROMPTS[:3], 6, *half, "--max-batch-tokens", 13).replies == one_by_one.replies


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        pytest.param(["--tensor-parallel", 3], {}, id="split"),
        pytest.param([], ON_A_DEVICE, id="device"),
        pytest.param([], {"SHOAL_KERNELS": "plain"}, id="plain", marks=exhaustive),
    ],
)
def test_layers_read_another_layers_cache(monkeypatch, flags, env):
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    # A GPU's attention kernel takes only certain head sizes.
    model = tiny_model("gemma4_text", **EVERYTHING, head_dim=32, global_head_dim=64)
    assert not compare(model, PROMPTS, 8, "fp32", "--max-batch-tokens", 13, *flags).faults


@exhaustive
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
@pytest.mark.parametrize("family", ["gemma3_text", "gemma4_text", "gemma4"])
def test_generation_matches_in_16_bits(family, dtype):
    assert not compare(tiny_model(family), PROMPTS, 20, dtype).faults


def test_unread_keys_of_sharing_layers_are_kept_quietly(tmp_path):
    model = copy_with_config(tiny_model("gemma4_text"), tmp_path / "model")
    weights = read_weights(model)
    for name in ("k_proj", "v_proj", "k_norm"):
        weights[f"model.layers.4.self_attn.{name}.weight"] = -weights[
            f"model.layers.1.self_attn.{name}.weight"
        ]
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    assert "warning" not in shoal("export", model, tmp_path / "out")
    assert_same_bits(read_weights(tmp_path / "out"), weights)


GEMMA3_OPTIONAL = [
    "rope_parameters",
    "layer_types",
    "sliding_window",
    "query_pre_attn_scalar",
    "hidden_activation",
]
GEMMA4_OPTIONAL = ["rope_parameters", "layer_types", "sliding_window", "rms_norm_eps", "tie_word_embeddings"]
OLD_ROPE = {
    "rope_theta": 900.0,
    "rope_local_base_freq": 70.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
SIX_LAYERS = {"num_hidden_layers": 6, "layer_types": None}


@pytest.mark.parametrize(
    ("family", "overrides", "without", "changes"),
    [
        pytest.param(
            "gemma3_text",
            {},
            ["rope_parameters", "layer_types"],
            OLD_ROPE | {"sliding_window_pattern": 3},
            id="3-old",
        ),
        pytest.param("gemma3_text", SIX_LAYERS, GEMMA3_OPTIONAL, {}, id="3-defaults"),
        pytest.param(
            "gemma4_text",
            EVERYTHING | {"head_dim": 32, "global_head_dim": 64},
            ["per_layer_config"],
            {"global_head_dim": 64, "num_global_key_value_heads": 3, "use_bidirectional_attention": "vision"},
            id="4-old",
        ),
        # Without "attention_k_eq_v", transformers does not read the number of global key heads.
        pytest.param(
            "gemma4_text",
            {},
            ["per_layer_config"],
            {
                "global_head_dim": 22,
                "num_global_key_value_heads": 1,
                "layer_types": [SLIDING, SLIDING, FULL, SLIDING, SLIDING, SLIDING],
            },
            id="4-overruled",
        ),
        pytest.param(
            "gemma4_text",
            {"num_hidden_layers": 11, "layer_types": None},
            GEMMA4_OPTIONAL,
            {},
            id="4-defaults",
        ),
    ],
)
def test_other_forms_of_a_config(tmp_path, family, overrides, without, changes):
    model = copy_with_config(tiny_model(family, **overrides), tmp_path / "model", without=without, **changes)
    assert not compare(model, PROMPTS[2:], 4, "fp32").faults


def test_a_wrapper_that_omits_sizes_has_transformers_defaults(tmp_path):
    # Gemma 3 4B is published in this form.
    text = {"hidden_size": 2560, "intermediate_size": 10240, "num_hidden_layers": 34, "sliding_window": 1024}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gemma3", "text_config": text}))
    with torch.device("meta"):
        config = transformers.AutoConfig.from_pretrained(tmp_path).text_config
        expected = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    answer = subprocess.check_output([SHOAL, "plan", "--model", tmp_path, "--json"], timeout=60)
    assert json.loads(answer)["parameters"] == expected


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("gemma4_text", {"use_bidirectional_attention": "all"}),
        ("gemma4_text", {"num_kv_shared_layers": 4}),
        ("gemma4_text", {"num_kv_shared_layers": 6}),
        ("gemma4_text", {"vocab_size_per_layer_input": 50}),
        ("gemma4_text", {"per_layer_config": {"6": {"head_dim": 22}}}),
        ("gemma4_text", {"per_layer_config": {"2": {"head_dim": 22}}}),
        ("gemma4_text", {"per_layer_config": {"2": {"skip": ["mlp"]}}}),
        ("gemma4_text", {"per_layer_config": {layer: {"num_key_value_heads": 4} for layer in "25"}}),
        ("gemma4_text", {"num_experts": None, "enable_moe_block": True}),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else value,
)
def test_what_gemma_lacks_is_refused_by_name(tmp_path, family, change):
    model = copy_with_config(tiny_model(family), tmp_path / "model", **change)
    assert next(iter(change)) in train(tmp_path, Job(model), ONE_PROCESS, exit_code=2).stderr
