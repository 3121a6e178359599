"""./run compare: its own judgement, and then the real models that it judges."""

import math
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest
import reference
import torch
import transformers
from conftest import ROOT, hub_model
from tiny_models import tiny_model

from bench.parity import qwen_moe
from bench.parity.compare import compare
from bench.parity.oracle import Oracle
from bench.parity.verdict import Opinion, Step, error_of_the_oracle, faults_of

PROMPT = "DeepSpeed is"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
heavy = pytest.mark.heavy


def step(error=0.0, shortfall=0.0, routing_gap=math.inf):
    """Our token is 1. With a shortfall, the oracle prefers 2."""
    return Step(0, 0, 1, -3.0 + error, Opinion(-3.0, 2 if shortfall else 1, -3.0 + shortfall, routing_gap))


@pytest.mark.parametrize(
    ("dtype", "steps", "passes"),
    [
        ("fp32", [step(error=9e-5)], True),
        ("fp32", [step(), step(), step(error=-2e-4)], False),
        ("fp32", [step(error=math.nan)], False),
        ("fp32", [step(shortfall=1e-6)], False),
        ("fp16", [step(shortfall=0.009)], True),
        ("fp16", [step(shortfall=0.02)], False),
        ("bf16", [step(shortfall=0.02)], True),
        ("fp16", [step(shortfall=1.0, routing_gap=0.001)], True),
        ("fp16", [step(shortfall=1.0, routing_gap=0.003)], False),
        ("fp16", [step(), step(), step(error=0.5, routing_gap=0.001)], True),
        ("fp16", [step(error=0.02, routing_gap=0.001)], False),
    ],
)
def test_only_near_ties_are_excused(dtype, steps, passes):
    assert (not list(faults_of(steps, dtype))) == passes


@pytest.mark.parametrize(
    ("theirs", "ours", "passes"),
    [
        (9e-5, step(error=1.5e-4), False),
        (1e-3, step(error=1.9e-3), True),
        (1e-3, step(error=2.1e-3), False),
        (1e-3, step(shortfall=1e-6), False),
        (math.nan, step(error=1.5e-4), False),
    ],
)
def test_fp32_may_be_inexact_only_where_transformers_is(theirs, ours, passes):
    rounded = replace(ours, oracle=replace(ours.oracle, logprob=ours.oracle.logprob + theirs))
    assert (not list(faults_of([ours], "fp32", error_of_the_oracle([rounded], [ours])))) == passes


def test_the_oracle_can_compute_in_fp64():
    folder, ids = tiny_model("gpt_neox"), [3, 1, 4, 15]
    exact = reference.load(folder).double()(torch.tensor([ids])).logits[0, -1].log_softmax(-1)
    [opinion] = Oracle(folder, "fp32", torch.float64).opinions(ids, [9])
    assert opinion.logprob == pytest.approx(exact[9].item(), abs=1e-12)


def test_the_oracle_is_transformers_in_fp32_on_the_rounded_weights():
    folder = tiny_model("mistral", model_type="mixtral", num_local_experts=5, num_experts_per_tok=2)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    for weight in model.parameters():
        weight.data = weight.data.bfloat16().float()
    ids = [3, 1, 4, 15, 9, 2]
    for place, opinion in enumerate(Oracle(folder, "bf16").opinions(ids[:3], ids[3:]), 3):
        output = model(torch.tensor([ids[:place]]), output_router_logits=True)
        logprobs = output.logits[0, -1].log_softmax(-1)
        scores = [sorted(layer[-1].tolist()) for layer in output.router_logits]
        assert opinion.best_token == logprobs.argmax()
        assert opinion.logprob == pytest.approx(logprobs[ids[place]].item(), abs=1e-5)
        assert opinion.routing_gap == pytest.approx(min(layer[-2] - layer[-3] for layer in scores), abs=1e-5)


def test_the_command_reports_on_smollm2():
    folder = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    words = [sys.executable, "-m", "bench.parity", folder, "--max-new-tokens", "32"]
    finished = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stderr
    assert finished.stdout.startswith(PROMPT)
    assert finished.stdout.endswith("Same token: 32 of 32\nSame whole text: yes\nPASSED\n")


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_small_real_models_match_transformers(name):
    assert not compare(hub_model(name), [PROMPT, "def add(a, b):\n"], 24, "fp32").faults


@heavy
@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "distilbert/distilgpt2",
        "openai-community/gpt2",
        "microsoft/phi-1_5",
        "EleutherAI/pythia-160m",
        GRANITE,
    ],
)
def test_real_models_match_transformers(name, dtype):
    assert not compare(hub_model(name), [PROMPT], 128, dtype).faults


@heavy
def test_olmo2_matches_transformers():
    assert not compare(hub_model("allenai/OLMo-2-0425-1B-Instruct"), [PROMPT], 128, "fp16").faults


def compare_whole_and_on_8_ranks(folder):
    whole, split = (compare(folder, [PROMPT], 128, "fp16", "--tensor-parallel", ranks) for ranks in (1, 8))
    assert not whole.faults and not split.faults
    assert split.generated.stats["weight_bytes"] < 1.05 * whole.generated.stats["weight_bytes"] / 8
    return whole, split


@heavy
def test_granite_gives_transformers_text_whole_and_on_8_ranks():
    whole, split = compare_whole_and_on_8_ranks(hub_model(GRANITE))
    assert not whole.differences and not split.differences


@heavy
def test_qwen_moe_shapes_give_transformers_tokens_whole_and_on_8_ranks():
    with tempfile.TemporaryDirectory() as scratch:  # pytest would keep the 3.5 GB.
        qwen_moe.write(folder := Path(scratch, "model"))
        whole, _ = compare_whole_and_on_8_ranks(folder)
    assert len(set(whole.generated.replies[0].token_ids)) > 100
