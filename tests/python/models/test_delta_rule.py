"""What only the families with the gated delta rule have. test_every_family.py covers the rest."""

from dataclasses import replace

import pytest
import reference
import torch
from generations import random_ids
from reference import Job, optimizer
from runs import (
    ON_A_DEVICE,
    ONE_PROCESS,
    Layout,
    assert_matches,
    assert_same_bits,
    assert_same_metrics,
    cases,
    shoal,
    train,
)
from safetensors.torch import save_file
from tiny_models import copy_with_config, read_weights, tiny_model

from bench.generation import generate
from bench.parity.compare import compare

PROMPTS = [random_ids(length, seed=length) for length in (1, 33, 70)]


def test_ranks_that_share_a_key_head_train_and_generate(tmp_path):
    # As in transformers' Trainer, a decay that spares vectors still reaches the convolution.
    rule = optimizer("AdamW", lr=2e-3, betas=[0.8, 0.97], eps=1e-6)
    job = Job(tiny_model("qwen3_next"), rule, steps=3, matrix_decay=2.0)
    run = train(tmp_path, job, Layout(0, 3, tensor=3), "--print-plan")
    assert_matches(run, reference.train(job))
    assert "in_proj_qkvz (2) column, 128 as 64 + 50 + 36" in " ".join(run.stderr.split())
    assert not compare(job.model, PROMPTS, 5, "fp32", "--tensor-parallel", 3).faults


@pytest.mark.exhaustive
def test_transformers_own_plan_gathers_every_projection(tmp_path):
    job = Job(tiny_model("qwen3_5_text"), steps=3)
    plan = reference.load(job.model).config.base_model_tp_plan
    model = copy_with_config(job.model, tmp_path / "model", base_model_tp_plan=plan)
    run = train(tmp_path, replace(job, model=model), Layout(0, 2, tensor=2), "--print-plan")
    assert_matches(run, reference.train(job))
    assert "in_proj_qkv (2) gathered column" in " ".join(run.stderr.split())


def test_a_gpu_trains_and_generates(tmp_path, monkeypatch):
    for name, value in ON_A_DEVICE.items():
        monkeypatch.setenv(name, value)
    job = Job(tiny_model("qwen3_5_text"), steps=2)
    assert_matches(train(tmp_path, job, ONE_PROCESS), reference.train(job))
    assert not compare(job.model, PROMPTS, 5, "fp32", "--max-batch-tokens", 29).faults


def as_published(folder):
    """Qwen3.5's files are bf16, apart from two vectors in each linear layer."""
    model = copy_with_config(tiny_model("qwen3_5_text"), folder)
    weights = {
        name: weight if name.endswith(("A_log", "linear_attn.norm.weight")) else weight.bfloat16()
        for name, weight in read_weights(model).items()
    }
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    return model


def test_the_published_fp32_vectors_are_never_rounded(tmp_path):
    model = as_published(tmp_path / "model")
    shoal("export", model, tmp_path / "exported")
    assert_same_bits(read_weights(tmp_path / "exported"), read_weights(model))
    job = Job(model, steps=2, freeze=("*layers.0.*",))
    run = train(tmp_path, job, Layout(3, 4, tensor=2), config={"bf16": {"enabled": True}})
    assert_same_metrics(run, reference.train(job), tolerance=5e-2)
    for name in ("A_log", "norm.weight"):
        name = f"model.layers.0.linear_attn.{name}"
        assert torch.equal(run.weights[name], read_weights(model)[name])


def test_bf16_files_match_in_fp32():
    # transformers reads the convolution's weight without calling its module, and computes in its dtype.
    assert not compare(tiny_model("qwen3_next", torch.bfloat16), PROMPTS[1:2], 5, "fp32").faults


def test_the_small_projections_are_not_quantized():
    def weight_bytes(**changes):
        model = tiny_model(
            "qwen3_5_text", hidden_size=64, num_hidden_layers=1, layer_types=["linear_attention"], **changes
        )
        return generate(model, PROMPTS[:1], 1, "--quantize", "int4").stats["weight_bytes"]

    def with_heads(count, dim):
        heads = {"linear_num_key_heads": count, "linear_num_value_heads": count}
        return weight_bytes(**heads, linear_key_head_dim=dim, linear_value_head_dim=dim)

    # The large matrices stay the same. Two more heads add rows to in_proj_a and in_proj_b, and values to
    # A_log and dt_bias, while the norm's weight shrinks.
    assert with_heads(4, 16) - with_heads(2, 32) == 4 * (2 * (2 * 64 + 2) - 16)


@pytest.mark.parametrize("family", cases(["qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"], ["qwen3_next"]))
def test_absent_keys_have_transformers_defaults(tmp_path, family):
    usual = {"num_hidden_layers": 5, "layer_types": None, "full_attention_interval": 4, "head_dim": 16}
    folder = tiny_model(family, **usual, linear_conv_kernel_dim=4, tie_word_embeddings=False)
    absent = [
        "layer_types",
        "full_attention_interval",
        "rope_parameters",
        "partial_rotary_factor",
        "hidden_act",
    ]
    absent += ["linear_conv_kernel_dim", "norm_topk_prob", "rms_norm_eps", "tie_word_embeddings"]
    assert not compare(copy_with_config(folder, tmp_path / "model", absent), PROMPTS[1:2], 4, "fp32").faults


@pytest.mark.parametrize(
    "change",
    [
        {"linear_num_key_heads": 2},
        {"hidden_act": "gelu"},
        {"layer_types": ["sliding_attention"] * 3},
        {"output_gate_type": "sigmoid"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_the_layers_cannot_do_is_refused_by_name(tmp_path, change):
    model = copy_with_config(tiny_model("qwen3_5_text"), tmp_path / "model", **change)
    assert next(iter(change)) in train(tmp_path, Job(model), ONE_PROCESS, exit_code=2).stderr
