"""A model's own dropout is applied as in transformers, with masks that no layout changes."""

import pytest
import reference
from reference import Job
from runs import ON_A_DEVICE, ONE_PROCESS, SHARDED, Layout, assert_matches, cases, train
from tiny_models import FAMILIES, VOCABULARY, copy_with_config, ragged_rows, tiny_model

# Every family gets every key, since one that transformers passes over must do nothing here either.
RATES = {
    "attention_dropout": 0.3,
    "attn_pdrop": 0.25,
    "embd_pdrop": 0.2,
    "embedding_dropout": 0.15,
    "resid_pdrop": 0.1,
    "residual_dropout": 0.35,
    "dropout": 0.12,
    "hidden_dropout": 0.22,
    "router_jitter_noise": 0.4,
}
USUAL = ["qwen3", "mixtral", "phi3", "phi", "starcoder2", "opt_norm_after", "falcon", "falcon_alibi"]


def check(scratch, model, layout, *flags, rows=None, **options):
    job = Job(model, rows=rows or ragged_rows(12), steps=3, eval_rows=ragged_rows(2, seed=1), noisy=True)
    run, expected = train(scratch, job, layout, *flags, **options), reference.train(job)
    assert_matches(run, expected)
    assert run.metrics[-1]["eval_loss"] == pytest.approx(expected.eval_losses[-1], rel=1e-4)


@pytest.mark.parametrize("family", cases(FAMILIES, USUAL))
def test_each_family_drops_what_transformers_drops(tmp_path, family):
    check(tmp_path, tiny_model(family, **RATES), ONE_PROCESS)


@pytest.mark.parametrize(
    ("family", "layout", "flags", "env"),
    [
        ("gpt2", SHARDED, ["--activation-checkpointing"], {}),
        ("gpt2", ONE_PROCESS, [], ON_A_DEVICE),
        ("opt", Layout(1, 3, tensor=3), [], {}),
    ],
    ids=["recomputing", "device", "tensor_parallel"],
)
def test_default_rates_give_the_same_masks_in_every_layout(tmp_path, family, layout, flags, env):
    extra = {"attention_dropout": 0.2} if family == "opt" else {}
    model = copy_with_config(tiny_model(family), tmp_path / "model", without=RATES, **extra)
    check(tmp_path, model, layout, *flags, env=env)


def test_rows_longer_than_the_attention_kernels_blocks(tmp_path):
    model = tiny_model("mistral", max_position_embeddings=700, sliding_window=550, attention_dropout=0.2)
    rows = [{"input_ids": [index * index % VOCABULARY for index in range(length)]} for length in (643, 130)]
    check(tmp_path, model, ONE_PROCESS, rows=rows)


def test_layerdrop_skips_whole_layers(tmp_path):
    check(tmp_path, tiny_model("opt", layerdrop=0.3), SHARDED)
