"""Frameworks that were written for DeepSpeed, unedited. Each script holds many comparisons."""

import sys

import pytest
from user_jobs import SCRIPTS, assert_ran, install_apart, launch, model_with_tokenizer, run_job

heavy = pytest.mark.heavy


@pytest.fixture(scope="session")
def installed(tmp_path_factory):
    return install_apart("requirements-heavy.txt", tmp_path_factory.mktemp("frameworks"))


def test_every_name_works_or_gives_an_alternative(tmp_path):
    assert_ran(run_job(tmp_path, sys.executable, SCRIPTS / "names.py"), ["deepspeed", "shoal", "objects"])


def test_a_script_names_its_gpu_and_parks_state(tmp_path):
    output = run_job(tmp_path, "env", "SHOAL_ACCELERATOR=simulated", sys.executable, SCRIPTS / "parking.py")
    assert_ran(output, ["stage 2", "stage 3"])


@heavy
@pytest.mark.parametrize("kind", ["trainer", "fabric"])
def test_lightning_matches_ddp(tmp_path, installed, kind):
    cases = [f"{kind}:2", f"{kind}:3"]
    assert_ran(launch(tmp_path, 2, "lightning_runs.py", *cases, packages=installed), cases)


@heavy
def test_openrlhf_matches_a_plain_loop(tmp_path, installed):
    cases, model = ["2", "3", "2:lora", "3:lora"], model_with_tokenizer("llama_tied")
    assert_ran(launch(tmp_path, 2, "openrlhf_runs.py", model, *cases, packages=installed), cases)


@heavy
def test_prompt_learning_matches_runs_without_deepspeed(tmp_path):
    cases = [f"trainer:{stage}:{method}" for method in ("prompt", "prefix", "ptuning") for stage in (2, 3)]
    assert_ran(launch(tmp_path, 2, "trainers.py", model_with_tokenizer("llama_tied"), *cases), cases)
