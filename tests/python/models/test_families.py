"""What is particular to some families: their configs, their files and their experts."""

import itertools

import pytest
import reference
import torch
from generations import random_ids
from reference import Job
from runs import ONE_PROCESS, Layout, assert_matches, cases, shoal, train
from safetensors.torch import save_file
from tiny_families import dense
from tiny_models import MIXTURES, copy_with_config, ragged_rows, read_weights, tiny_model

from bench.generation import generate
from bench.parity.compare import compare

# Shorter and longer than a cache block and than every window.
PROMPTS = [random_ids(length, seed=length) for length in (1, 7, 33, 70)]
CHUNKED = ("--max-batch-tokens", 13)
PLAIN = {"SHOAL_KERNELS": "plain"}
# These only combine options that other families have.
RECOMBINED = ["ministral", "starcoder2"]


def most_of(families):
    return cases(families, usual=[family for family in families if family not in RECOMBINED])


def short_job(model, **options):
    return Job(model, **{"steps": 3} | options)


def check_training(scratch, job, layout, *flags, **options):
    run = train(scratch, job, layout, *flags, **options)
    assert_matches(run, reference.train(job))
    return run


@pytest.mark.parametrize(
    ("family", "dtype"),
    cases(
        itertools.product(["qwen2_moe", "granitemoe", "phi", "gpt2", "gemma2"], ["fp16", "bf16"]),
        usual=[("qwen2_moe", "fp16"), ("granitemoe", "bf16"), ("phi", "bf16"), ("gpt2", "fp16")],
    ),
)
def test_generation_matches_in_16_bits(family, dtype):
    assert not compare(tiny_model(family), PROMPTS, 20, dtype).faults


def test_phi3_starts_again_when_a_sequence_outgrows_its_short_rope():
    factors = {"short_factor": [1.0, 1.1, 1.3, 1.6, 2.0], "long_factor": [1.2, 1.9, 2.7, 3.5, 4.4]}
    rope = {"rope_type": "longrope", "rope_theta": 300.0, "partial_rotary_factor": 0.8, **factors}
    folder = tiny_model(
        "phi3", rope_parameters=rope, original_max_position_embeddings=40, sliding_window=None
    )
    model = reference.load(folder)
    # The second prompt starts like the first, but is long from the start.
    prompts = [PROMPTS[2], PROMPTS[2] + PROMPTS[2]]
    for prompt, reply in zip(prompts, generate(folder, prompts, 16, *CHUNKED).replies, strict=True):
        ids = list(prompt)
        for token, logprob in zip(reply.token_ids, reply.logprobs, strict=True):
            with torch.no_grad():
                wanted = model(torch.tensor([ids]), use_cache=False).logits[0, -1].log_softmax(0)
            assert (token, logprob) == (wanted.argmax(), pytest.approx(wanted.max().item(), abs=1e-4))
            ids.append(token)


@pytest.mark.parametrize(
    ("layout", "flags", "env"),
    [
        (ONE_PROCESS, [], PLAIN),
        pytest.param(Layout(1, 2), [], {}, marks=pytest.mark.exhaustive),
        (Layout(3, 3), ["--activation-checkpointing"], {}),
    ],
    ids=["plain", "stage1", "stage3-recomputing"],
)
def test_no_layout_changes_the_auxiliary_loss(tmp_path, layout, flags, env):
    job = short_job(tiny_model("qwen2_moe"), eval_rows=ragged_rows(5, seed=1))
    run = check_training(tmp_path, job, layout, *flags, env=env)
    assert run.metrics[-1]["eval_loss"] == pytest.approx(reference.train(job).eval_losses[-1], rel=1e-4)


def test_idle_experts_are_still_updated_and_stall_nothing(tmp_path):
    # Two tokens choose at most 4 of the 16 experts, and two of the ranks get no row.
    job = short_job(tiny_model("mixtral", num_local_experts=16), rows=[{"input_ids": [5, 9]}], batch=3)
    run = check_training(tmp_path, job, Layout(3, 3))
    start = reference.train(job).start
    assert all(not torch.equal(run.weights[name], start[name]) for name in start if ".experts." in name)


@pytest.mark.parametrize("family", ["qwen2_moe", "mixtral"])
@pytest.mark.filterwarnings("error:.*missing adapter keys")
def test_peft_reads_a_default_adapter_for_experts(tmp_path, family):
    base = tiny_model(family)
    run = train(tmp_path, Job(base, steps=2), ONE_PROCESS, "--lora-rank", 3, "--lora-dropout", 0.1)
    loaded = reference.saved_weights(reference.load(base, run.output))
    torch.testing.assert_close(loaded, run.weights)
    assert generate(run.output, PROMPTS, 1).replies != generate(base, PROMPTS, 1).replies


@pytest.mark.parametrize("family", ["qwen2_moe", "mixtral", "granitemoe"])
def test_experts_saved_as_transformers_holds_them(tmp_path, family):
    reference.load(tiny_model(family)).save_pretrained(tmp_path, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in read_weights(tmp_path))
    assert generate(tmp_path, PROMPTS, 5).replies == generate(tiny_model(family), PROMPTS, 5).replies


def test_old_files_without_the_root_module_open_quietly(tmp_path):
    model = copy_with_config(tiny_model("gpt2"), tmp_path / "model")
    bare = {name.removeprefix("transformer."): tensor for name, tensor in read_weights(model).items()}
    save_file(bare | {"h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.bool)}, model / "model.safetensors")
    run = train(tmp_path, short_job(model), ONE_PROCESS)
    assert_matches(run, reference.train(short_job(tiny_model("gpt2"))))
    assert "warning" not in run.stderr


def test_rows_are_cut_where_learned_positions_end(tmp_path):
    model = tiny_model("opt", max_position_embeddings=50)
    cut = [{key: values[:50] for key, values in row.items()} for row in ragged_rows(24)]
    assert "longer than 50 tokens" in train(tmp_path, short_job(model), ONE_PROCESS, exit_code=2).stderr
    run = train(tmp_path, short_job(model), ONE_PROCESS, "--long-rows", "truncate")
    assert_matches(run, reference.train(short_job(model, rows=cut)))
    assert "to 50 tokens" in run.stderr


@pytest.mark.parametrize(
    "family",
    most_of(
        [*MIXTURES, "phi3", "phi", "gpt2", "opt", "falcon", "gemma2", "smollm3", *RECOMBINED, *dense.FAMILIES]
    ),
)
def test_a_key_that_the_config_lacks_has_transformers_default(tmp_path, family):
    optional = [
        "rope_parameters",
        "partial_rotary_factor",
        "sliding_window",
        "layer_types",
        "hidden_act",
        "activation",
        "activation_function",
        "rms_norm_eps",
        "layer_norm_eps",
        "layer_norm_epsilon",
        "norm_topk_prob",
        "qkv_bias",
        "enable_bias",
        "n_inner",
        "ffn_hidden_size",
        "multi_query",
        "parallel_attn",
        "norm_epsilon",
        "use_bias",
        "hidden_activation",
        "query_pre_attn_scalar",
        "attn_logit_softcapping",
        "final_logit_softcapping",
        "no_rope_layers",
        "no_rope_layer_interval",
        "use_parallel_residual",
        "logit_scale",
        "sliding_window_pattern",
    ]
    optional += ["tie_word_embeddings"] * (family != "granitemoe")
    optional += ["attention_bias"] * (family in ("glm4", "gpt_neox", "cohere2"))
    deep = {"num_hidden_layers": 5, "layer_types": None}  # The default pattern of layers repeats every four.
    overrides = {"phi3": {"hidden_size": 48}, "smollm3": deep, "olmo3": deep, "cohere2": deep}.get(family, {})
    if family == "smollm3":
        overrides |= {"use_sliding_window": False, "sliding_window": None}
    model = copy_with_config(tiny_model(family, **overrides), tmp_path / "model", without=optional)
    assert not compare(model, PROMPTS[2:], 4, "fp32").faults


@pytest.mark.parametrize(
    ("family", "without", "changes"),
    [
        # As transformers 4 wrote it. Only hidden_activation counts, and a null turns a cap off.
        (
            "gemma2",
            ["rope_parameters", "layer_types", "tie_word_embeddings"],
            {
                "rope_theta": 70.0,
                "hidden_act": "relu",
                "sliding_window_size": 3,
                "cache_implementation": "hybrid",
            },
        ),
        ("gemma2", [], {"attn_logit_softcapping": None, "final_logit_softcapping": None}),
        ("smollm3", ["layer_types"], {"no_rope_layers": [0, 1, 0, 1]}),
        ("smollm3", ["layer_types"], {"use_sliding_window": False}),
        (
            "smollm3",
            ["rope_parameters"],
            {"rope_theta": 70.0, "rope_scaling": None, "use_sliding_window": False},
        ),
        # Both keys reach only the full layers.
        (
            "olmo3",
            ["rope_parameters"],
            {"rope_theta": 70.0, "rope_scaling": {"rope_type": "linear", "factor": 3.0}},
        ),
        (
            "gpt_neox",
            ["rope_parameters"],
            {"rotary_pct": 0.5, "rotary_emb_base": 70, "use_parallel_residual": False},
        ),
        ("gpt_neox", [], {"hidden_act": "gelu_fast"}),
        ("cohere2", ["layer_types"], {"sliding_window_pattern": 2}),
        (
            "ministral3",
            [],
            {
                "sliding_window": 5,
                "rope_parameters": {
                    "rope_type": "proportional",
                    "partial_rotary_factor": 0.6,
                    "factor": 2.0,
                    "llama_4_scaling_beta": 0.3,
                    "original_max_position_embeddings": 9,
                },
            },
        ),
    ],
    ids=[
        "gemma2-old",
        "gemma2-uncapped",
        "smollm3-listed",
        "smollm3-no-window",
        "smollm3-old",
        "olmo3-old",
        "gpt_neox-old",
        "gpt_neox-20b",
        "cohere2-old",
        "ministral3-proportional",
    ],
)
def test_other_forms_of_a_config(tmp_path, family, without, changes):
    model = copy_with_config(tiny_model(family), tmp_path / "model", without=without, **changes)
    assert not compare(model, PROMPTS[2:], 4, "fp32").faults


def test_gemma_rounds_its_embedding_scale_to_the_weights_dtype(tmp_path):
    # With its branches silenced and a large epsilon, the model's logits are proportional to the scale.
    model = copy_with_config(tiny_model("gemma2"), tmp_path / "model", rms_norm_eps=9.0)
    weights = read_weights(model)
    silenced = {name: -torch.ones_like(weight) for name, weight in weights.items() if ".post_" in name}
    save_file(weights | silenced, model / "model.safetensors", {"format": "pt"})
    assert max(step.error for step in compare(model, PROMPTS, 2, "bf16").steps) < 1e-5


def test_gpt_neox_keeps_its_cache_in_fp32():
    assert max(step.error for step in compare(tiny_model("gpt_neox"), PROMPTS, 4, "bf16").steps) < 1e-4


def test_a_new_gemma_starts_with_norms_that_scale_by_one(tmp_path):
    job = Job(tiny_model("gemma2"), reference.optimizer("SGD", lr=1e-12), steps=1)
    weights = train(tmp_path, job, ONE_PROCESS, "--random-init").weights
    assert max(weight.abs().max() for name, weight in weights.items() if "norm" in name) < 1e-9


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("gpt_neox", {"use_parallel_residual": False}),
        (
            "ministral3",
            {
                "rope_parameters": dense.FAMILIES["ministral3"]["rope_parameters"]
                | {"llama_4_scaling_beta": 0.5}
            },
        ),
    ],
    ids=["parallel", "query-scale"],
)
def test_an_adapter_notices_a_setting_that_changes_no_shape(tmp_path, family, change):
    adapter = train(tmp_path, Job(tiny_model(family), steps=0), ONE_PROCESS, "--lora-rank", 2).output
    changed = copy_with_config(tiny_model(family), tmp_path / "model", **change)
    assert "the settings" in shoal("export", adapter, tmp_path / "merged", "--base", changed, exit_code=2)


def test_another_familys_key_does_nothing(tmp_path):
    model = copy_with_config(tiny_model("opt"), tmp_path / "model", rms_norm_eps=0.5)
    assert not compare(model, PROMPTS[2:], 4, "fp32").faults


@pytest.mark.parametrize(
    ("family", "change"),
    [
        ("mixtral", {"num_experts_per_tok": 6}),
        ("gpt2", {"add_cross_attention": True}),
        ("gpt2", {"activation_function": "mish"}),
        ("opt", {"layer_norm_elementwise_affine": False}),
        ("falcon_grouped", {"parallel_attn": False}),
        ("granite", {"logits_scaling": 0}),
        ("llama_tied", {"is_causal": False}),
        ("qwen3", {"attention_chunk_size": 8}),
        ("qwen2", {"attention_dropout": 1.0}),
        ("gpt2", {"hidden_size": 48}),
        ("gemma2", {"use_bidirectional_attention": True}),
        ("gemma2", {"hidden_activation": "mish"}),
        ("gemma2", {"final_logit_softcapping": 0}),
        ("smollm3", {"no_rope_layers": [1, 0]}),
        ("olmo3", {"rope_parameters": {"rope_type": "default", "rope_theta": 70.0}}),
        ("olmo2", {"rope_parameters": {"full_attention": {"rope_type": "default"}}}),
        ("olmo3", {"rope_parameters": {"full_attention": dense.YARN | {"truncate": False}}}),
        ("cohere2", {"logit_scale": 0}),
        ("starcoder2", {"layer_types": ["full_attention", "sliding_attention"]}),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else value,
)
def test_what_a_family_lacks_is_refused_by_name(tmp_path, family, change):
    model = copy_with_config(tiny_model(family), tmp_path / "model", **change)
    assert next(iter(change)) in train(tmp_path, Job(model), ONE_PROCESS, exit_code=2).stderr
