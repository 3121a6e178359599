"""An adapter generates and exports what PEFT computes, on the base that it was trained on."""

import contextlib
import json
import random
import shutil
import subprocess
from dataclasses import replace

import peft
import pytest
import reference
import torch
from conftest import SHOAL
from mock_hub import NAME, MockHub
from reference import Job
from runs import MOST_RANKS, ONE_PROCESS, SHARDED, assert_generates_as, cases, shoal, train
from safetensors.torch import save_file
from tiny_models import (
    VOCABULARY,
    copy_with_config,
    ragged_rows,
    read_weights,
    tiny_adapter,
    tiny_model,
    write_rows,
)

PROMPTS = [random.Random(length).choices(range(VOCABULARY), k=length) for length in (3, 41)]
SPLIT = ("--tensor-parallel", min(2, MOST_RANKS))

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's, about tied and transposed layers.

VARIANTS = {
    "dora": ("llama_biased", {"use_dora": True, "use_rslora": True}),
    "dora_transposed": ("gpt2", {"use_dora": True}),
    "patterns": (
        "qwen2",
        {
            "target_modules": r".*\.[02]\..*(q|o|down)_proj",
            "rank_pattern": {"q_proj": 2, r"^model\.layers\.2\.mlp\.down_proj": 9},
            "alpha_pattern": {"o_proj": 64},
        },
    ),
    "some_layers": (
        "qwen2",
        {
            "target_modules": ["v_proj", "up_proj", "absent_proj"],
            "layers_to_transform": [0, 2],
            "exclude_modules": ["layers.2.mlp.up_proj"],
        },
    ),
    "tables": ("llama_biased", {"target_modules": ["k_proj", "embed_tokens", "lm_head"]}),
    "tied_tables": ("llama_tied", {"target_modules": ["k_proj", "embed_tokens", "lm_head"]}),
    "tied_tables_dora": ("llama_tied", {"target_modules": ["embed_tokens", "lm_head"], "use_dora": True}),
    "tied_head_in_full": ("llama_tied", {"modules_to_save": ["lm_head"]}),
    "kept_tie": ("llama_tied", {"target_modules": ["k_proj", "embed_tokens"], "ensure_weight_tying": True}),
    "biases": ("llama_biased", {"target_modules": ["q_proj", "o_proj"], "bias": "all", "lora_bias": True}),
    "own_biases": ("llama_biased", {"target_modules": ["v_proj", "down_proj"], "bias": "lora_only"}),
    "tokens": ("llama_tied", {"trainable_token_indices": [PROMPTS[0][1], PROMPTS[1][7], 96]}),
    "other_tokens_in_the_head": (
        "llama_tied",
        {"trainable_token_indices": {"embed_tokens": [PROMPTS[1][7]], "lm_head": [2, 96]}},
    ),
    "final_norm_in_full": ("qwen3", {"modules_to_save": ["norm"]}),
    "resized": ("phi", {"vocabulary": 103}),
    "resized_target": ("llama_tied", {"vocabulary": 103, "target_modules": ["k_proj", "embed_tokens"]}),
    "resized_in_full": ("llama_tied", {"vocabulary": 103, "modules_to_save": ["embed_tokens", "lm_head"]}),
    "resized_tokens": ("llama_tied", {"vocabulary": 103, "trainable_token_indices": [PROMPTS[1][7], 101]}),
    "experts": ("mixtral", {}),
    "experts_and_shared": ("qwen2_moe", {"use_rslora": True}),
    "stacked_experts": (
        "granitemoe",
        {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "router.weight"]},
    ),
}


def logits_of(model):
    with torch.no_grad():
        return model(input_ids=torch.tensor(PROMPTS[1:])).logits


def scores_of(logits):
    return logits[0].log_softmax(-1)[range(len(PROMPTS[1]) - 1), PROMPTS[1][1:]]


def prompt_scores(scratch, folder, *flags):
    prompts = write_rows(scratch / "prompts.jsonl", [{"input_ids": PROMPTS[1]}])
    words = ["generate", "--model", folder, "--prompts", prompts, "--json", "--prompt-logprobs", *flags]
    reply = json.loads(subprocess.check_output([SHOAL, *words, "--max-new-tokens", "1"]))
    return torch.tensor(reply["prompt_logprobs"][1:])


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_peft_adapter_generates_and_exports_as_peft_computes(tmp_path, variant):
    family, options = VARIANTS[variant]
    adapter = tiny_adapter(tiny_model(family), **options)
    oracle = reference.load(tiny_model(family), adapter, options.get("vocabulary")).eval()
    assert_generates_as(oracle, adapter, PROMPTS, *SPLIT)
    shoal("export", adapter, tmp_path)
    torch.testing.assert_close(logits_of(reference.load(tmp_path)), logits_of(oracle), rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize(
    "variant", cases(["resized_in_full", "resized_target", "resized_tokens"], ["resized_in_full"])
)
def test_an_adapter_with_a_larger_vocabulary_trains_on_its_new_tokens(tmp_path, variant):
    family, options = VARIANTS[variant]
    adapter = tiny_adapter(tiny_model(family), **options)
    ids = [3, 102, 99, 7, 100]
    run = train(
        tmp_path,
        Job(tiny_model(family), rows=[{"input_ids": ids}] * 12, adapter=adapter, steps=1),
        ONE_PROCESS,
    )
    before = reference.load(tiny_model(family), adapter, 103)
    loss = before(input_ids=torch.tensor([ids]), labels=torch.tensor([ids])).loss.item()
    assert run.metrics[0]["loss"] == pytest.approx(loss, rel=1e-5)
    assert_generates_as(reference.load(tiny_model(family), run.output, 103), run.output, [ids])


def test_peft_goes_on_training_every_module_that_a_short_name_took(tmp_path):
    flags = ["--lora-rank", 2, "--lora-train-full", "norm"]
    out = train(tmp_path, Job(tiny_model("qwen3"), steps=2), ONE_PROCESS, *flags).output
    assert "base_model.model.model.layers.0.input_layernorm.weight" in read_weights(out)
    reference.load(tiny_model("qwen3"), out).save_pretrained(tmp_path / "again")
    assert read_weights(tmp_path / "again").keys() == read_weights(out).keys()


def test_an_adapter_with_factors_for_each_expert_as_under_transformers_4(tmp_path):
    base = tiny_model("mixtral", dtype=torch.bfloat16)
    merged = {name: tensor.float() for name, tensor in read_weights(base).items()}
    factors, generator = {}, torch.Generator().manual_seed(0)
    for name, weight in merged.items():
        if ".block_sparse_moe." in name:
            down, up = (
                0.1 * torch.randn(size, generator=generator)
                for size in [(2, weight.shape[1]), (len(weight), 2)]
            )
            weight += 3 * up @ down
            module = "base_model.model." + name.removesuffix(".weight")
            factors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
    adapter = tmp_path / "adapter"
    peft.LoraConfig(
        r=2, lora_alpha=6, target_modules=["gate", "w1", "w2", "w3"], base_model_name_or_path=str(base)
    ).save_pretrained(adapter)
    save_file(factors, adapter / "adapter_model.safetensors")
    shoal("export", adapter, tmp_path / "merged")
    torch.testing.assert_close(read_weights(tmp_path / "merged"), merged)
    assert_generates_as(reference.load(tmp_path / "merged"), adapter, PROMPTS, *SPLIT)

    # They go on training in that form, which PEFT converts when it loads them.
    job = Job(base, adapter=adapter, steps=2, eval_rows=ragged_rows(3, seed=1))
    run = train(tmp_path, job, replace(SHARDED, tensor=SHARDED.ranks))
    assert not any(torch.equal(run.weights[name], start) for name, start in factors.items())
    loss = reference.mean_loss(reference.load(base, run.output), job.eval_rows).item()
    assert run.metrics[-1]["eval_loss"] == pytest.approx(loss, rel=1e-4)


@pytest.mark.parametrize("flags", [[], ["--lora-train-full", "lm_head,norm"]], ids=["lora", "and_full"])
def test_an_update_below_the_last_bit_of_bf16_is_kept(tmp_path, flags):
    base = tiny_model("llama_biased", dtype=torch.bfloat16)
    job = Job(base, reference.optimizer("AdamW", lr=5e-6, weight_decay=0.0), steps=20)
    adapter = train(tmp_path, job, ONE_PROCESS, "--lora-rank", 16, *flags).output
    before, after = logits_of(reference.load(base)), logits_of(reference.load(base, adapter))

    def lost(got, wanted, start):
        return float((got - wanted).norm() / (wanted - start).norm())

    assert "--dtype fp16 or bf16 halves the size" in shoal("export", adapter, tmp_path / "merged")
    assert lost(logits_of(reference.load(tmp_path / "merged")), after, before) < 0.01
    assert "rounding to bf16" in shoal("export", adapter, tmp_path / "small", "--dtype", "bf16")
    assert lost(logits_of(reference.load(tmp_path / "small")), after, before) > 0.3

    assert lost(prompt_scores(tmp_path, adapter), scores_of(after), scores_of(before)) < 0.01


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama_tied", {}),
        ("granitemoe", {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
    ids=["dense", "experts"],
)
def test_an_adapter_is_not_quantized_with_its_base(tmp_path, monkeypatch, family, options):
    monkeypatch.setenv("SHOAL_KERNELS", "plain")  # The tuned kernels round activations, which adds noise.
    base = tiny_model(family, hidden_size=96, intermediate_size=128)
    adapter = tiny_adapter(base, lora_alpha=0.02, **options)
    effect = scores_of(logits_of(reference.load(base, adapter))) - scores_of(logits_of(reference.load(base)))
    plain, adapted = (prompt_scores(tmp_path, folder, "--quantize", "int4") for folder in (base, adapter))
    assert torch.cosine_similarity(adapted - plain, effect, dim=0) > 0.8


def change_weights(model):
    weights = {name: tensor.clone() for name, tensor in read_weights(model).items()}
    weights["model.embed_tokens.weight"][-1, -1] += 1
    save_file(weights, model / "model.safetensors")


def change_settings(model):
    config = json.loads((model / "config.json").read_text())
    config["rope_parameters"]["rope_theta"] *= 2
    (model / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(("change", "named"), [(change_weights, "weights"), (change_settings, "config.json")])
def test_a_changed_base_is_an_error_and_a_copy_is_not(tmp_path, change, named):
    base = shutil.copytree(tiny_model("llama_tied"), tmp_path / "base")
    flags = ["--lora-rank", 2, "--save-every", 2]
    out = train(tmp_path, Job(base, steps=2), SHARDED, *flags).output
    change(base)
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"input_ids": [1]}])
    for error in [
        shoal("export", out, tmp_path / "merged", exit_code=2),
        shoal(
            "generate", "--model", out / "checkpoints" / "step-2", "--prompts", prompts, "--json", exit_code=2
        ),
        train(tmp_path, Job(base, steps=3), ONE_PROCESS, *flags, "--resume", output=out, exit_code=2).stderr,
        train(tmp_path, Job(base, adapter=out), ONE_PROCESS, exit_code=2).stderr,
    ]:
        assert str(base) in error and named in error

    # The same values, in other files and with keys that compute nothing.
    same = copy_with_config(
        tiny_model("llama_tied", max_shard_size="30KB"), tmp_path / "same", use_cache=False
    )
    shoal("export", out, tmp_path / "merged", "--base", same)
    train(tmp_path, Job(same, steps=3), ONE_PROCESS, *flags, "--resume", output=out)


def test_a_base_whose_rope_differs_only_for_long_rows_is_another_base(tmp_path):
    def scaled(factor):
        rope = {"rope_type": "dynamic", "rope_theta": 300.0, "factor": factor}
        return copy_with_config(tiny_model("llama_tied"), tmp_path / str(factor), rope_parameters=rope)

    out = train(tmp_path, Job(scaled(2.0), steps=1), ONE_PROCESS, "--lora-rank", 2).output
    assert "config.json" in shoal("export", out, tmp_path / "merged", "--base", scaled(4.0), exit_code=2)


def test_a_full_checkpoint_knows_its_base_too(tmp_path):
    base = shutil.copytree(tiny_model("llama_tied"), tmp_path / "base")
    out = train(tmp_path, Job(base, steps=1), ONE_PROCESS, "--save-every", 1).output
    change_weights(base)
    assert (
        str(base)
        in train(tmp_path, Job(base, steps=2), ONE_PROCESS, "--resume", output=out, exit_code=2).stderr
    )
    own = shutil.copytree(out / "checkpoints" / "step-1", tmp_path / "own")
    train(tmp_path, Job(own, steps=2), ONE_PROCESS, "--resume", output=out)
    train(tmp_path, Job(tiny_model("llama_tied"), steps=3), ONE_PROCESS, "--resume", output=out)


def test_a_model_in_the_adapters_folder_is_its_base(tmp_path):
    other = tiny_model("llama_tied", rms_norm_eps=0.1)
    folder = shutil.copytree(tiny_adapter(tiny_model("llama_tied")), tmp_path / "both")
    shutil.copytree(other, folder, dirs_exist_ok=True)
    assert_generates_as(reference.load(other, folder), folder, PROMPTS)


def test_an_adapter_keeps_the_revision_of_a_base_on_the_hub(tmp_path, monkeypatch):
    def files_of(model):
        return {file.name: file.read_bytes() for file in model.iterdir()}

    old, new = tiny_model("llama_tied"), tiny_model("llama_tied", rms_norm_eps=0.1)
    with contextlib.closing(MockHub()) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        commit = hub.push(files_of(old))
        out = train(tmp_path, Job(NAME, steps=1), ONE_PROCESS, "--lora-rank", 2).output
        config = json.loads((out / "adapter_config.json").read_text())
        assert (config["base_model_name_or_path"], config["revision"]) == (NAME, commit)
        hub.push(files_of(new))
        assert_generates_as(reference.load(old, out), out, PROMPTS)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "another_cache"))
        assert commit in shoal("export", out, tmp_path / "merged", "--base", NAME, exit_code=2)
