"""ZenFlow against a plain version of its description, in one process."""

import itertools
from dataclasses import replace

import pytest
import reference
import torch
from reference import Job
from runs import (
    ON_A_DEVICE,
    SHARDED,
    Layout,
    assert_identical,
    assert_matches,
    assert_same_change,
    cases,
    shoal,
    train,
)
from tiny_models import read_weights, tiny_model

STEPWISE = {"topk_ratio": 0.3, "select_strategy": "step", "select_interval": 7, "update_interval": 3}
SECTIONS = {
    "stepwise": STEPWISE,
    "overlap": STEPWISE | {"overlap_step": True, "full_warm_up_rounds": 2, "offload": True},
    "automatic": {"select_strategy": "epoch", "select_interval": 2, "auto_ratio": 0.6, "overlap_step": True},
    "nothing": STEPWISE | {"topk_ratio": 0},
}
ON_THE_CPU = {"SHOAL_ACCELERATOR": "cpu"}


def job_for(section, family="llama_biased"):
    return Job(tiny_model(family), steps=16, zenflow=section)


@pytest.mark.parametrize(
    ("section", "stage", "ranks"),
    cases(
        itertools.product(SECTIONS, (1, 2, 3), (1, 2, 3)),
        usual=[
            ("stepwise", 1, 2),
            ("overlap", 2, 1),
            ("overlap", 3, 3),
            ("automatic", 3, 1),
            ("nothing", 2, 3),
        ],
    ),
)
def test_it_matches_its_description(tmp_path, section, stage, ranks):
    job = job_for(SECTIONS[section])
    expected = reference.train(job)
    assert expected.losses != pytest.approx(reference.train(replace(job, zenflow=None)).losses, rel=1e-2)
    assert_matches(train(tmp_path, job, Layout(stage, ranks, accumulate=True), env=ON_A_DEVICE), expected)


@pytest.mark.parametrize(
    ("family", "layout", "env"),
    [
        ("gpt2", Layout(2, 2, tensor=2), ON_THE_CPU),
        ("granitemoe", Layout(1, 3), ON_THE_CPU),
        ("qwen3", Layout(3, 2, tensor=2), ON_A_DEVICE),
    ],
    ids=["transposed_split", "stacked", "split_with_weights_on_the_host"],
)
def test_columns_are_those_of_the_whole_matrix(tmp_path, family, layout, env):
    job = job_for(SECTIONS["automatic"] | {"topk_ratio": 0.2}, family)
    offload = {"offload_param": {"device": "cpu"}} if layout.stage == 3 else None
    assert_matches(train(tmp_path, job, layout, env=env, offload=offload), reference.train(job))


def test_selecting_everything_is_adamw(tmp_path):
    job = job_for(SECTIONS["overlap"] | {"topk_ratio": 1})
    assert_matches(train(tmp_path, job, SHARDED), reference.train(replace(job, zenflow=None)))


@pytest.mark.parametrize(
    ("section", "config"),
    [
        ("overlap", {"fp16": {"enabled": True, "initial_scale_power": 20, "loss_scale_window": 2}}),
        ("automatic", {"bf16": {"enabled": True}}),
    ],
    ids=["fp16", "bf16"],
)
def test_neither_saving_nor_resuming_nor_the_workers_pace_changes_a_bit(tmp_path, section, config):
    job = job_for(SECTIONS[section] | {"pt_reserved_cores_perc": 0.25})
    options = {"config": config, "env": ON_A_DEVICE | {"OMP_NUM_THREADS": "1"}}
    unbroken = train(tmp_path, job, SHARDED, **options)
    assert any(unbroken.column("skipped")) == ("fp16" in config)
    run = train(tmp_path, replace(job, steps=9), SHARDED, "--save-every", 1, **options)
    options["env"] |= {"OMP_NUM_THREADS": "4", "OMP_WAIT_POLICY": "passive"}
    for steps in (10, job.steps):
        run = train(tmp_path, replace(job, steps=steps), SHARDED, "--resume", output=run.output, **options)
    assert "1 for training and 3 for the optimizer" in run.stderr
    assert_identical(run, unbroken)


def test_another_layout_resumes_in_mid_interval(tmp_path):
    job = job_for(SECTIONS["overlap"])
    stopped = train(tmp_path, replace(job, steps=6), Layout(3, 3), "--save-every", 6)
    resumed = train(tmp_path, job, Layout(1, 2, tensor=2), "--resume", output=stopped.output)
    assert_matches(resumed, reference.train(job))


def test_it_takes_over_from_a_checkpoint_of_plain_adamw(tmp_path):
    job = job_for(STEPWISE | {"select_interval": 100})
    stopped = train(tmp_path, replace(job, steps=3, zenflow=None), SHARDED, "--save-every", 3)
    resumed = train(tmp_path, job, SHARDED, "--resume", output=stopped.output)
    assert "zenflow has changed" in resumed.stderr
    assert_matches(resumed, reference.train(replace(job, zenflow=job.zenflow | {"full_warm_up_rounds": 3})))


@pytest.mark.parametrize(("steps", "overlap"), [(7, False), (11, True)])
def test_what_is_pending_is_in_the_result_the_checkpoint_and_the_evaluation(tmp_path, steps, overlap):
    job = job_for(
        {"update_interval": 8, "select_strategy": "step", "select_interval": 50, "overlap_step": overlap}
    )
    job = replace(job, steps=steps, eval_rows=job.rows[:5])
    expected = reference.train(job)
    run = train(tmp_path, job, Layout(2, 2), "--save-every", steps, "--eval-every", 2)
    assert_matches(run, expected)
    (checkpoint,) = (run.output / "checkpoints").glob("step-*")
    shoal("export", checkpoint, tmp_path / "exported")
    assert_same_change(read_weights(tmp_path / "exported"), expected)
    with torch.no_grad():
        saved_loss = reference.mean_loss(reference.load(run.output), job.eval_rows).item()
    assert run.metrics[-1]["eval_loss"] == pytest.approx(saved_loss, rel=1e-5)


def test_turning_it_or_its_overlap_off_keeps_what_was_pending(tmp_path):
    job = replace(job_for(SECTIONS["overlap"]), steps=6)
    stopped = train(tmp_path, job, Layout(2, 1), "--save-every", 6)
    for section in (None, job.zenflow | {"overlap_step": False}):
        resumed = train(
            tmp_path, replace(job, zenflow=section), Layout(2, 1), "--resume", output=stopped.output
        )
        assert_same_change(resumed.weights, reference.train(job))
