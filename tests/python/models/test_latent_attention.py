"""What latent attention adds to the checks that every family gets."""

import json

import pytest
import reference
import torch
from generations import random_ids, run
from reference import Job
from runs import MOST_RANKS, ON_A_DEVICE, ONE_PROCESS, assert_generates_as, assert_matches, train
from safetensors.torch import save_file
from tiny_models import copy_with_config, read_weights, tiny_adapter, tiny_model

from bench.generation import generate
from bench.parity.compare import compare

PROMPTS = [random_ids(length, seed=length) for length in (2, 41)]
SPLIT = ("--tensor-parallel", min(3, MOST_RANKS))
# Moonlight's queries have no latent, and its experts, like Kimi-K2's, form one group.
MOONLIGHT = {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "attention_bias": False}
# The keys of DeepSeek's own code, in transformers 4's spelling.
PUBLISHED = {
    "auto_map": {"AutoModelForCausalLM": "modeling_deepseek.DeepseekV3ForCausalLM"},
    "aux_loss_alpha": 0.001,
    "ep_size": 1,
    "moe_layer_freq": 1,
    "num_nextn_predict_layers": 1,
    "rope_scaling": {
        "type": "yarn",
        "factor": 4,
        "beta_fast": 1.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 32,
    },
    "rope_theta": 50,
    "scoring_func": "sigmoid",
    "seq_aux": True,
    "topk_method": "noaux_tc",
}
ONLY_IN_TRANSFORMERS = ["rope_parameters", "rope_interleave", "head_dim", "qk_head_dim"]


def test_published_files_train_and_generate(tmp_path):
    source = tiny_model("deepseek_v3", **MOONLIGHT)
    model = copy_with_config(source, tmp_path / "model", ONLY_IN_TRANSFORMERS, **PUBLISHED)
    job = Job(model, steps=2)
    expected, oracle = reference.train(job), reference.load(model)
    next_token_layer = {"model.layers.2.eh_proj.weight": torch.randn(3, 6)}
    save_file(read_weights(source) | next_token_layer, model / "model.safetensors", {"format": "pt"})
    assert_generates_as(oracle, copy_with_config(model, tmp_path / "kimi", model_type="kimi_k2"), PROMPTS)
    trained = train(tmp_path, job, ONE_PROCESS)
    for name, tensor in next_token_layer.items():
        assert torch.equal(trained.weights.pop(name), tensor)
    assert_matches(trained, expected)


@pytest.mark.parametrize(
    "options", [{"use_dora": True}, pytest.param({"lora_bias": True}, marks=pytest.mark.exhaustive)], ids=str
)
@pytest.mark.filterwarnings("ignore:.*lora_bias")
def test_an_adapter_reaches_the_absorbed_matrix(options):
    model = tiny_model("deepseek_v3")
    targets = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj", "o_proj"]
    adapter = tiny_adapter(model, target_modules=targets, **options)
    assert_generates_as(reference.load(model, adapter).eval(), adapter, PROMPTS, *SPLIT)


@pytest.mark.parametrize("kind", ["int4", pytest.param("int8", marks=pytest.mark.exhaustive)])
def test_quantized_replies_have_the_same_bits_in_any_batch(kind):
    model, flags = tiny_model("deepseek_v3"), ("--quantize", kind, "--dtype", "bf16")
    together = generate(model, PROMPTS, 5, *flags, "--threads", 3)
    in_turn = generate(model, PROMPTS, 5, *flags, "--threads", 1, "--max-batch-tokens", 1)
    assert together.replies == in_turn.replies


def test_the_cache_holds_one_latent_and_one_rotated_key_for_each_token():
    model = tiny_model("deepseek_v3")
    config = json.loads((model / "config.json").read_text())
    per_token = 4 * config["num_hidden_layers"] * (config["kv_lora_rank"] + config["qk_rope_head_dim"])
    assert generate(model, PROMPTS[1:], 3).stats["peak_cache_bytes"] == 48 * per_token


def test_a_gpu_generates_the_same(monkeypatch):
    for name, value in ON_A_DEVICE.items():
        monkeypatch.setenv(name, value)
    model = tiny_model("deepseek_v3", rope_interleave=False)
    assert_generates_as(reference.load(model), model, PROMPTS, "--max-batch-tokens", 13)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
def test_the_published_head_sizes_past_one_span_of_keys(dtype):
    sizes = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
    assert not compare(
        tiny_model("deepseek_v3", max_position_embeddings=512, **sizes), [random_ids(290, seed=0)], 6, dtype
    ).faults


@pytest.mark.exhaustive
def test_generation_refuses_a_plan_that_cuts_through_heads(tmp_path):
    plan = {"layers.*.self_attn.kv_b_proj": "colwise"}
    model = copy_with_config(tiny_model("deepseek_v3"), tmp_path / "model", base_model_tp_plan=plan)
    _, stderr = run(
        model,
        "--prompts",
        "/dev/stdin",
        "--json",
        "--tensor-parallel",
        2,
        stdin=b'{"input_ids": [1]}',
        exit_code=2,
    )
    assert "kv_b_proj.weight whole or split by heads" in stderr


@pytest.mark.parametrize("change", [{"num_key_value_heads": 1}, {"qk_rope_head_dim": 5}], ids=str)
def test_impossible_heads_are_refused_by_name(tmp_path, change):
    model = copy_with_config(tiny_model("deepseek_v3"), tmp_path / "model", **change)
    assert next(iter(change)) in run(model, "--prompt", "a", exit_code=2)[1]
