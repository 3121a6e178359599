"""Frozen tensors, LoRA, activation checkpointing and training from random weights."""

import itertools
import json
import shutil
from dataclasses import replace
from fnmatch import fnmatchcase

import pytest
import reference
import torch
from reference import ADAMW, MUON, Job
from runs import (
    EVERY_STAGE,
    ONE_PROCESS,
    SHARDED,
    Layout,
    assert_identical,
    assert_matches,
    assert_same_bits,
    cases,
    on,
    shoal,
    train,
)
from safetensors.torch import save_file
from tiny_models import ragged_rows, read_weights, tiny_adapter, tiny_model

RULES = {"adamw": ADAMW, "muon": MUON}
with_both_rules = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)

# q, k and v, like gate and up, may share a product, so freezing part of such a set is the hard case.
SCATTERED = ("*embed_tokens*", "model.layers.0.*", "*.k_proj.*", "*.up_proj.weight", "*.o_proj.bias")
ALL_BUT_ONE_NORM = (
    "*embed_tokens*",
    "*_proj.*",
    "*layernorm*",
    "model.norm.*",
    "*.q_norm.*",
    "model.layers.1.*",
)
TRAINED_IN_FULL = ["lm_head", "embed_tokens", "input_layernorm"]


def at_every_stage(*rules):
    """Runs a test with each rule at each stage. By default the stages take the rules in turn."""
    usual = list(zip(itertools.cycle(rules), EVERY_STAGE))
    return pytest.mark.parametrize(
        ("rule", "layout"), cases(itertools.product(rules, EVERY_STAGE), usual), ids=str
    )


def check_frozen(scratch, job, layout):
    """Returns the names of the tensors that were trained."""
    run, expected = train(scratch, job, layout), reference.train(job)
    assert_matches(run, expected)
    frozen = {name for name in expected.start if any(fnmatchcase(name, glob) for glob in job.freeze)}
    assert_same_bits(
        {name: run.weights[name] for name in frozen}, {name: expected.start[name] for name in frozen}
    )
    return expected.start.keys() - frozen


@at_every_stage("adamw", "muon")
def test_frozen_subset(tmp_path, rule, layout):
    check_frozen(tmp_path, Job(tiny_model("llama_biased"), RULES[rule], freeze=SCATTERED), layout)


@pytest.mark.parametrize("freeze", [("*_proj.weight",), ("*norm*", "*embed*")], ids=["muon", "adamw"])
def test_muon_with_one_group_empty(tmp_path, freeze):
    check_frozen(tmp_path, Job(tiny_model("llama_tied"), MUON, freeze=freeze), SHARDED)


@on([Layout(1, 3), Layout(3, 3, accumulate=True)])
def test_ranks_with_nothing_to_update(tmp_path, layout):
    job = Job(tiny_model("qwen3", head_dim=2), MUON, freeze=ALL_BUT_ONE_NORM)
    assert check_frozen(tmp_path, job, layout) == {"model.layers.0.self_attn.k_norm.weight"}


@pytest.mark.parametrize(
    ("glob", "named"), [("*.qproj.*", "*.qproj.*"), ("*", "--freeze")], ids=["none", "all"]
)
def test_freezing_nothing_or_everything_is_refused(tmp_path, glob, named):
    job = Job(tiny_model("llama_tied"), freeze=[glob])
    assert named in train(tmp_path, job, ONE_PROCESS, exit_code=2).stderr


def lora_job(family, rule=ADAMW, **options):
    model = tiny_model(family)
    return Job(model, rule, adapter=tiny_adapter(model, **options))


def first_adapter(scratch, job, *flags):
    """The adapter that `flags` start from."""
    return train(scratch, replace(job, steps=0), ONE_PROCESS, *flags).output


@at_every_stage("muon", "adamw")
def test_lora_matches_peft(tmp_path, rule, layout):
    job = lora_job("llama_tied", RULES[rule])
    assert_matches(train(tmp_path, job, layout), reference.train(job))


@with_both_rules
def test_an_adapter_with_few_targets_and_modules_trained_in_full(tmp_path, rule):
    job = lora_job(
        "llama_biased", rule, target_modules=["k_proj", "up_proj"], modules_to_save=TRAINED_IN_FULL
    )
    assert_matches(train(tmp_path, job, SHARDED), reference.train(job))


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ([], {}),
        (
            ["--lora-targets", "q_proj,down_proj", "--lora-train-full", ",".join(TRAINED_IN_FULL)],
            {"target_modules": ["q_proj", "down_proj"], "modules_to_save": TRAINED_IN_FULL},
        ),
    ],
    ids=["all_linear", "chosen"],
)
def test_a_new_adapter_is_the_one_that_peft_would_train(tmp_path, flags, options):
    job = Job(tiny_model("qwen2"))
    flags = ["--lora-rank", 3, "--lora-alpha", 11, *flags]
    start = first_adapter(tmp_path, job, *flags)
    config = json.loads((start / "adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"]) == (3, 11)
    assert read_weights(start).keys() == read_weights(tiny_adapter(job.model, **options)).keys()
    for name, tensor in read_weights(start).items():
        assert tensor.any() == ("lora_B" not in name), name
    assert_matches(train(tmp_path, job, SHARDED, *flags), reference.train(replace(job, adapter=start)))


def test_peft_loads_the_adapter_and_export_merges_it_as_peft_does(tmp_path):
    job = replace(lora_job("llama_biased", modules_to_save=["lm_head"]), eval_rows=ragged_rows(3, seed=1))
    adapter = train(tmp_path, job, SHARDED).output
    adapted = reference.load(job.model, adapter)
    loss = pytest.approx(reference.train(job).eval_losses[-1], rel=1e-4)
    assert reference.mean_loss(adapted, job.eval_rows).item() == loss

    shoal("export", adapter, tmp_path / "merged")
    merged = reference.saved_weights(adapted.merge_and_unload())
    torch.testing.assert_close(read_weights(tmp_path / "merged"), merged, rtol=0, atol=1e-6)
    assert reference.mean_loss(reference.load(tmp_path / "merged"), job.eval_rows).item() == loss


def test_a_tied_matrix_that_is_trained_in_full_stays_one_parameter(tmp_path):
    job = Job(tiny_model("llama_tied"), steps=2, eval_rows=ragged_rows(3, seed=1))
    expected = reference.load(job.model, first_adapter(tmp_path, job, "--lora-rank", 3))
    expected.get_input_embeddings().weight.requires_grad_()
    reference.mean_loss(expected, job.rows[: job.batch]).backward()

    layout = replace(SHARDED, tensor=SHARDED.ranks)
    run = train(tmp_path, job, layout, "--lora-rank", 3, "--lora-train-full", "lm_head")
    assert run.column("grad_norm")[0] == pytest.approx(reference.clip(expected, 0), rel=1e-4)
    loss = reference.mean_loss(reference.load(job.model, run.output), job.eval_rows).item()
    assert run.metrics[-1]["eval_loss"] == pytest.approx(loss, rel=1e-4)
    # PEFT wants it under both names.
    assert torch.equal(*(tensor for name, tensor in run.weights.items() if "lora_" not in name))


def test_an_untrained_end_token_that_stays_frozen_gets_a_warning(tmp_path):
    # The twins lie far apart in a large table, so different ranks read them.
    model = shutil.copytree(tiny_model("llama_tied", vocab_size=6000), tmp_path / "model")
    weights = {name: tensor.clone() for name, tensor in read_weights(model).items()}
    table = weights["model.embed_tokens.weight"]
    table[5990], table[8] = 1.01 * table[7], 0
    save_file(weights, model / "model.safetensors")

    def warning(end_token, layout, *flags):
        rows = [{"input_ids": [*row["input_ids"], end_token]} for row in ragged_rows(6)]
        stderr = train(tmp_path, Job(model, rows=rows, steps=1), layout, *flags).stderr
        return "".join(line for line in stderr.splitlines() if "looks untrained" in line)

    lora = ["--lora-rank", 2]
    assert "--lora-train-full lm_head" in warning(7, replace(SHARDED, tensor=SHARDED.ranks), *lora)
    assert "narrow --freeze" in warning(8, ONE_PROCESS, "--freeze", "lm_head.*")
    assert not warning(7, ONE_PROCESS, *lora, "--lora-train-full", "lm_head")
    assert not warning(9, ONE_PROCESS, *lora)


def test_lora_dropout_is_the_same_in_every_layout(tmp_path):
    job, flags = Job(tiny_model("llama_tied")), ["--lora-rank", 5, "--lora-dropout", 0.3]
    start = first_adapter(tmp_path, job, *flags)
    expected = train(tmp_path, job, ONE_PROCESS, *flags).trajectory(read_weights(start))
    without_dropout = reference.train(replace(job, adapter=start))  # The reference stays in eval mode.
    assert expected.grad_norms != pytest.approx(without_dropout.grad_norms, rel=1e-2)
    assert expected.losses == pytest.approx(without_dropout.losses, rel=2e-2)
    assert_matches(train(tmp_path, job, Layout(1, 3), *flags), expected)
    assert_matches(train(tmp_path, job, SHARDED, *flags, "--activation-checkpointing"), expected)


@pytest.mark.parametrize(
    ("freeze", "layout"),
    [((), Layout(3, 3, accumulate=True)), (SCATTERED, Layout(1, 2))],
    ids=["all", "part"],
)
def test_activation_checkpointing_changes_no_bit(tmp_path, freeze, layout):
    job = Job(tiny_model("llama_biased"), freeze=freeze)
    assert_identical(train(tmp_path, job, layout, "--activation-checkpointing"), train(tmp_path, job, layout))


@pytest.fixture
def config_only(tmp_path):
    (tmp_path / "model").mkdir()
    shutil.copy(tiny_model("llama_biased", initializer_range=0.05) / "config.json", tmp_path / "model")
    return tmp_path / "model"


def test_random_weights_depend_on_the_seed_and_not_the_layout(tmp_path, config_only):
    def drawn(layout, seed):
        return train(tmp_path, Job(config_only, steps=0), layout, "--random-init", "--seed", seed).weights

    weights = drawn(ONE_PROCESS, seed=1)
    assert_same_bits(drawn(Layout(1, 2), seed=1), weights)
    assert_same_bits(drawn(Layout(3, 3), seed=1), weights)
    assert not torch.equal(drawn(ONE_PROCESS, seed=2)["lm_head.weight"], weights["lm_head.weight"])


def test_random_weights_are_drawn_as_in_transformers_and_train(tmp_path, config_only):
    start = train(tmp_path, Job(config_only, steps=0), ONE_PROCESS, "--random-init")
    matrices = [tensor for tensor in start.weights.values() if tensor.ndim == 2]
    assert len({tuple(matrix[0, :4].tolist()) for matrix in matrices}) == len(matrices)
    for name, tensor in start.weights.items():
        if tensor.ndim == 2:
            assert (tensor.mean().item(), tensor.std().item()) == pytest.approx((0, 0.05), abs=5e-3), name
        else:
            assert tensor.eq(0 if name.endswith("bias") else 1).all(), name
    run = train(tmp_path, Job(config_only), SHARDED, "--random-init")
    assert_matches(run, reference.train(Job(start.output)))
