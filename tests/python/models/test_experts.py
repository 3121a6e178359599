"""What is particular to the routers and experts of gpt-oss, GLM-4.5 and OLMoE."""

import pytest
import reference
import torch
from generations import random_ids, run
from reference import Job
from runs import ON_A_DEVICE, ONE_PROCESS, Layout, assert_matches, cases, shoal, train
from safetensors.torch import save_file
from tiny_models import copy_with_config, read_weights, sizes, tiny_model

from bench.generation import generate
from bench.parity.compare import compare

PROMPTS = [random_ids(length, seed=length) for length in (7, 33)]


def test_ranks_split_interleaved_experts_and_add_the_down_bias_once(tmp_path):
    model = tiny_model("gpt_oss")
    job = Job(model, reference.MUON, steps=3)
    assert_matches(train(tmp_path, job, Layout(2, 3, tensor=3)), reference.train(job))
    assert not compare(model, PROMPTS, 6, "fp32", "--tensor-parallel", 2).faults


@pytest.mark.exhaustive
def test_zenflow_selects_the_inputs_of_transposed_stacks(tmp_path):
    job = Job(tiny_model("gpt_oss"), steps=5, zenflow={"update_interval": 2, "topk_ratio": 0.2})
    assert_matches(train(tmp_path, job, Layout(2, 2, tensor=2)), reference.train(job))


def test_a_gpu_multiplies_transposed_stacks_in_groups(tmp_path):
    # Every token takes every expert, so that no rounding reverses a choice.
    model = tiny_model("gpt_oss", **sizes(48, 6, 2, 16), head_dim=8, num_experts_per_tok=5)
    job = Job(model, reference.optimizer("SGD", lr=50), steps=1, clipping=0)  # Outweighs rounding.
    weights = train(tmp_path, job, ONE_PROCESS, "--dtype", "bf16", env=ON_A_DEVICE).weights
    expected = reference.train(job)
    for name in (name for name in weights if ".experts." in name):
        change = expected.weights[name] - expected.start[name]
        assert (weights[name] - expected.weights[name]).norm() < 0.15 * change.norm(), name


# 2880 is gpt-oss's own width. Like 272, it gives these ranks equal shares that are no multiple of 16.
@pytest.mark.parametrize(("width", "ranks"), cases([(272, 2), (2880, 8)], [(272, 2)]))
def test_int4_has_the_same_codes_on_any_number_of_ranks(monkeypatch, width, ranks):
    shape = sizes(width, 8, 8, width) | {"head_dim": 64, "num_hidden_layers": 1}
    model = tiny_model("gpt_oss", **shape, num_local_experts=2, num_experts_per_tok=2)

    def first_logprobs(*flags):
        return [
            reply.logprobs[0] for reply in generate(model, PROMPTS, 1, "--quantize", "int4", *flags).replies
        ]

    tuned = first_logprobs("--tensor-parallel", ranks)
    monkeypatch.setenv("SHOAL_KERNELS", "plain")  # It rounds no tokens, so the weights alone could differ.
    whole = first_logprobs()
    assert first_logprobs("--tensor-parallel", ranks) == pytest.approx(whole, abs=1e-4)
    assert tuned == pytest.approx(whole, abs=0.05)


def test_a_sigmoid_router_stays_in_fp32_and_its_bias_is_never_trained(tmp_path):
    model = tiny_model("glm4_moe")
    assert not compare(model, PROMPTS, 10, "bf16").faults
    weights = train(tmp_path, Job(model, steps=1), ONE_PROCESS, "--dtype", "bf16").weights
    bias, router = (f"model.layers.1.mlp.gate.{name}" for name in ("e_score_correction_bias", "weight"))
    assert torch.equal(weights[bias], read_weights(model)[bias])
    assert not torch.equal(weights[router], weights[router].bfloat16().float())


def test_each_layer_is_saved_in_the_form_that_it_came_in(tmp_path):
    model = copy_with_config(tiny_model("glm4_moe"), tmp_path / "model")
    weights = read_weights(model)
    stacks = {name: weight.detach() for name, weight in reference.load(model).named_parameters()}
    weights = {name: weight for name, weight in weights.items() if ".1.mlp.experts." not in name}
    weights |= {name: weight for name, weight in stacks.items() if ".1.mlp.experts." in name}
    # A layer for multi-token prediction, which the decoder does not use.
    weights["model.layers.3.mlp.experts.0.up_proj.weight"] = torch.randn(3, 5)
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    assert generate(model, PROMPTS, 5).replies == generate(tiny_model("glm4_moe"), PROMPTS, 5).replies
    torch.testing.assert_close(
        train(tmp_path, Job(model, steps=0), ONE_PROCESS).weights, weights, rtol=0, atol=0
    )


ROUTER_KEYS = ["n_group", "topk_group", "routed_scaling_factor", "norm_topk_prob", "first_k_dense_replace"]
OLD_YARN = {"rope_type": "yarn", "factor": 3.0, "truncate": False, "original_max_position_embeddings": 16}
CONFIGS = {
    "gpt_oss-defaults": (
        ["rope_parameters", "layer_types", "swiglu_limit", "swiglu_alpha", "attention_bias", "rms_norm_eps"],
        {"num_experts_per_tok": 4},
    ),
    "gpt_oss-old": (["rope_parameters"], {"rope_theta": 70, "rope_scaling": OLD_YARN, "hidden_act": "mish"}),
    "glm4_moe-defaults": (["rope_parameters", "partial_rotary_factor", "rms_norm_eps", *ROUTER_KEYS], {}),
    "glm4_moe-unnormalized": ([], {"norm_topk_prob": False, "n_group": 3, "topk_group": 1}),
    "olmoe-defaults": (["rope_parameters", "rms_norm_eps", "clip_qkv", "norm_topk_prob"], {}),
    "olmoe-renormalized": ([], {"norm_topk_prob": True}),
}


@pytest.mark.parametrize("name", CONFIGS)
def test_other_forms_of_a_config(tmp_path, name):
    without, changes = CONFIGS[name]
    model = copy_with_config(tiny_model(name.split("-")[0]), tmp_path / "model", without=without, **changes)
    assert not compare(model, PROMPTS[1:], 4, "fp32").faults


@pytest.mark.parametrize(
    ("family", "key", "value"),
    [
        ("gpt_oss", "swiglu_limit", 0),
        ("gpt_oss", "num_local_experts", 0),
        ("glm4_moe", "n_group", 5),
        ("glm4_moe", "n_group", 12),
        ("glm4_moe", "topk_group", 5),
        ("glm4_moe", "num_experts_per_tok", 7),
        ("glm4_moe", "scoring_func", "softmax"),
        ("glm4_moe", "n_routed_experts", 1 << 20),
        ("olmoe", "clip_qkv", -1),
    ],
)
def test_an_impossible_setting_is_refused_by_name(tmp_path, family, key, value):
    model = copy_with_config(tiny_model(family), tmp_path / "model", **{key: value})
    assert key in run(model, "--prompt", "a", exit_code=2)[1]


@pytest.mark.parametrize(
    ("family", "change"), [("gpt_oss", {"swiglu_alpha": 1.5}), ("glm4_moe", {"routed_scaling_factor": 1.0})]
)
def test_an_adapter_notices_other_settings_of_the_experts(tmp_path, family, change):
    adapter = train(tmp_path, Job(tiny_model(family), steps=1), ONE_PROCESS, "--lora-rank", 2).output
    changed = copy_with_config(tiny_model(family), tmp_path / "model", **change)
    assert "the settings" in shoal("export", adapter, tmp_path / "merged", "--base", changed, exit_code=2)
