"""Each update rule, sharded, against its plain form in one process; and fp16's loss scaling."""

import itertools
import math
from dataclasses import replace

import pytest
import reference
import torch
from reference import ADAMW, MUON, Job, optimizer
from runs import (
    EVERY_LAYOUT,
    FEW_LAYOUTS,
    ONE_PROCESS,
    SHARDED,
    Layout,
    assert_matches,
    assert_same_bits,
    assert_same_change,
    assert_same_metrics,
    cases,
    on,
    train,
)
from tiny_models import ragged_rows, read_weights, tiny_model

RULES = {
    "adam_with_l2": optimizer("Adam", **ADAMW["params"] | {"weight_decay": 0.01}, adam_w_mode=False),
    "adagrad": optimizer("Adagrad", lr=5e-3, eps=1e-4, weight_decay=0.01),
    "sgd": optimizer("SGD", lr=0.1, momentum=0.9, weight_decay=0.01),
    # The trust ratios of this model's tensors fall below, between and above these bounds.
    "lamb": optimizer("Lamb", **ADAMW["params"] | {"lr": 1e-2}, min_coeff=0.22, max_coeff=0.5),
}


def muon(**params):
    return optimizer("Muon", **MUON["params"] | params)


@on(EVERY_LAYOUT, usual=[Layout(0, 2), Layout(1, 2, True), Layout(2, 1, True), Layout(3, 3)])
def test_muon_matches(tmp_path, layout):
    job = Job(tiny_model("llama_tied"), MUON)
    assert min(reference.train(job).grad_norms) > job.clipping
    assert_matches(train(tmp_path, job, layout), reference.train(job))


@pytest.mark.parametrize(
    ("method", "kernels"),
    cases(
        itertools.product(["gram", "standard"], ["tuned", "plain"]),
        usual=[("gram", "plain"), ("standard", "tuned")],
    ),
)
def test_both_newton_schulz_methods(tmp_path, method, kernels):
    job = Job(tiny_model("llama_biased"), muon(ns_method=method))
    assert_matches(train(tmp_path, job, SHARDED, env={"SHOAL_KERNELS": kernels}), reference.train(job))


@on([ONE_PROCESS, Layout(3, 3)], usual=[Layout(3, 3)])
def test_per_head_muon(tmp_path, layout):
    job = Job(tiny_model("qwen3"), muon(per_head_muon=True))
    assert_matches(train(tmp_path, job, layout), reference.train(job))


def test_a_schedule_keeps_the_ratio_of_muons_two_rates(tmp_path):
    job = Job(tiny_model("llama_tied"), MUON)
    params = {"warmup_max_lr": MUON["params"]["muon_lr"], "warmup_num_steps": 4}
    run = train(tmp_path, job, ONE_PROCESS, config={"scheduler": {"type": "WarmupLR", "params": params}})
    factors = (0, 0, math.log(2, 4), math.log(3, 4), 1, 1, 1, 1, 1, 1)
    assert_matches(run, reference.train(job, factors))


def test_the_split_between_muon_and_adamw_is_printed_once(tmp_path):
    stderr = train(tmp_path, Job(tiny_model("mistral"), MUON, steps=1), SHARDED).stderr
    # Seven matrices in each of two blocks; the embedding, the head and five norms.
    for rule, tensors in (("Muon", 14), ("AdamW", 7)):
        lines = [line for line in stderr.splitlines() if rule in line and f"({tensors} tensors" in line]
        assert len(lines) == 1, stderr


@pytest.mark.parametrize(
    ("rule", "layout"),
    cases(
        itertools.product(RULES, FEW_LAYOUTS),
        usual=[
            ("adam_with_l2", ONE_PROCESS),
            ("adagrad", Layout(1, 2, True)),
            ("sgd", Layout(1, 2, True)),
            ("lamb", Layout(3, 3)),
        ],
    ),
    ids=str,
)
def test_rule_matches(tmp_path, rule, layout):
    job = Job(tiny_model("llama_biased"), RULES[rule])
    assert_matches(train(tmp_path, job, layout), reference.train(job))


@on(FEW_LAYOUTS, usual=[Layout(1, 2, True)])
def test_lion_matches(tmp_path, layout):
    lr = 2e-4
    job = Job(tiny_model("llama_biased"), optimizer("Lion", lr=lr, betas=[0.8, 0.95], weight_decay=0.5))
    run, expected = train(tmp_path, job, layout), reference.train(job)
    assert_same_metrics(run, expected)
    # Rounding can flip the sign of a momentum near zero, which moves that one weight by two whole steps.
    errors = torch.cat([(run.weights[name] - wanted).flatten() for name, wanted in expected.weights.items()])
    assert (errors.abs() > lr / 100).float().mean() < 1e-3


# At the usual rates the model memorises its one batch, and fp16's rounding then grows from step to step.
SLOW_MUON = muon(muon_lr=2e-3, adam_lr=4e-4)
SLOW_ADAMW = optimizer("AdamW", **ADAMW["params"] | {"lr": 4e-4})


def fp16(scale_power, **more):
    return {"fp16": {"enabled": True, "initial_scale_power": scale_power, "hysteresis": 1, **more}}


def fp16_job(rule, steps):
    """Every step sees the same rows, so a skipped step changes nothing for the later ones."""
    return Job(tiny_model("llama_tied", dtype=torch.float16), rule, rows=ragged_rows(6), steps=steps)


@pytest.mark.parametrize(
    ("rule", "layout"),
    [
        pytest.param(SLOW_MUON, ONE_PROCESS, marks=pytest.mark.exhaustive),
        (SLOW_MUON, Layout(3, 3, accumulate=True)),
        (SLOW_ADAMW, Layout(2, 2)),
    ],
    ids=["muon", "muon_sharded", "adamw_sharded"],
)
def test_fp16_recovers_from_overflows_as_if_they_had_not_happened(tmp_path, rule, layout):
    job = fp16_job(rule, steps=24)
    run = train(tmp_path, job, layout, config=fp16(30))
    skipped = run.column("skipped")
    assert [norm is None for norm in run.column("grad_norm")] == skipped
    opening_skips = skipped.index(False)
    assert opening_skips > 0

    # Each skip halved the scale. Starting from where it ended must give the same bits.
    rest = replace(job, steps=job.steps - opening_skips)
    spared = train(tmp_path, rest, layout, config=fp16(30 - opening_skips))
    assert run.column("loss")[opening_skips:] == spared.column("loss")
    assert_same_bits(run.weights, spared.weights)

    expected = reference.train(replace(job, steps=skipped.count(False)))
    applied = [line for line in run.metrics if not line["skipped"]]
    assert len(applied) >= 5
    assert [line["loss"] for line in applied] == pytest.approx(expected.losses, rel=1e-2)
    assert [line["grad_norm"] for line in applied] == pytest.approx(expected.grad_norms, rel=1e-2)
    assert_same_change(run.weights, expected, tolerance=5e-2)


def test_a_skipped_step_names_a_tensor_and_leaves_the_weights_alone(tmp_path):
    job = fp16_job(MUON, steps=2)
    run = train(tmp_path, job, SHARDED, config=fp16(30))
    assert run.column("skipped") == [True, True]
    assert_same_bits(run.weights, read_weights(job.model))
    reports = [line for line in run.stderr.splitlines() if "skip" in line.lower()]
    assert any(name in line for line in reports for name in run.weights), run.stderr


def test_endless_overflow_at_the_lowest_scale_stops_the_run(tmp_path):
    job = fp16_job(ADAMW, steps=200)
    run = train(tmp_path, job, SHARDED, config=fp16(30, min_loss_scale=2**29), exit_code=1)
    assert len(run.metrics) < job.steps
    assert "bf16" in run.stderr
