"""Every family gets all that Llama has, and gives transformers' results.

By default each family trains on one layout and generates once. To run everything for one family:

    ./run test tests/python/models/test_every_family.py -m '' -k FAMILY
"""

import json
import statistics
import subprocess
from dataclasses import replace

import pytest
import reference
import torch
from conftest import SHOAL
from generations import random_ids
from reference import ADAMW, MUON, Job
from runs import (
    EVERY_LAYOUT,
    ON_A_DEVICE,
    ONE_PROCESS,
    SHARDED,
    Layout,
    assert_generates_as,
    assert_matches,
    assert_same_metrics,
    cases,
    shoal,
    train,
)
from tiny_models import FAMILIES, LLAMA_LIKE, read_weights, tiny_adapter, tiny_model

from bench.generation import generate
from bench.parity.compare import compare

# Shorter and longer than a cache block and than every window.
PROMPTS = [random_ids(length, seed=length) for length in (1, 7, 33, 70)]
CHUNKED = ("--max-batch-tokens", 13)
PLAIN = {"SHOAL_KERNELS": "plain"}
# test_zero_parity.py trains the Llamas, and the last two only combine options that other families have.
TRAINED_BY_DEFAULT = [name for name in FAMILIES if name not in [*LLAMA_LIKE, "ministral", "starcoder2"]]


def every_family(*usual):
    """Runs a test for each family: by default for those named, and for the rest under `-m exhaustive`."""
    return pytest.mark.parametrize("family", cases(FAMILIES, usual))


def job_for(family, **options):
    return Job(tiny_model(family), **{"steps": 3} | options)


def check_training(scratch, job, layout, *flags, **options):
    run = train(scratch, job, layout, *flags, **options)
    assert_matches(run, reference.train(job))
    return run


def most_ranks(family):
    """Three ranks divide few of the head counts and widths."""
    return 2 if family == "mistral" else 3


def split(family):
    return Layout(0, most_ranks(family), tensor=most_ranks(family))


@every_family(*TRAINED_BY_DEFAULT)
def test_training_matches(tmp_path, family):
    check_training(tmp_path, job_for(family), SHARDED)


@every_family()
@pytest.mark.parametrize("layout", EVERY_LAYOUT, ids=str)
def test_every_stage_and_rank_count(tmp_path, family, layout):
    check_training(tmp_path, job_for(family), layout)


@every_family("gemma2", "smollm3")
def test_recomputing_trains_a_model_that_transformers_opens(tmp_path, family):
    run = check_training(tmp_path, job_for(family), Layout(3, 3), "--activation-checkpointing")
    assert_generates_as(reference.load(run.output), run.output, PROMPTS)


@every_family("gemma2")
def test_the_plain_forms_train_the_same(tmp_path, family):
    check_training(tmp_path, job_for(family), ONE_PROCESS, env=PLAIN)


@every_family()
def test_a_gpu_trains_with_everything_offloaded(tmp_path, family):
    disk = {"device": "nvme", "nvme_path": str(tmp_path / "swap")}
    offload = {"offload_optimizer": disk, "offload_param": {"device": "cpu"}}
    check_training(tmp_path, job_for(family), SHARDED, offload=offload, env=ON_A_DEVICE)


@every_family()
def test_bf16_training_stays_close(tmp_path, family):
    job = job_for(family)
    run = train(tmp_path, job, SHARDED, config={"bf16": {"enabled": True}})
    assert_same_metrics(run, reference.train(job), tolerance=5e-2)


@every_family("qwen2_moe", "granitemoe", "gpt2")
def test_muon_sees_each_stored_matrix(tmp_path, family):
    check_training(tmp_path, job_for(family, optimizer=MUON), SHARDED)


@every_family("phi3", "gemma2", "phi", "falcon", "falcon_alibi", "olmo2")
def test_tensor_parallel_training(tmp_path, family):
    check_training(tmp_path, job_for(family, optimizer=ADAMW), split(family))


@every_family("granitemoe", "gpt2")
def test_tensor_parallel_muon(tmp_path, family):
    check_training(tmp_path, job_for(family, optimizer=MUON), split(family))


@every_family()
def test_another_layout_resumes_and_exports(tmp_path, family):
    job, output = job_for(family), tmp_path / "out"
    for step, layout in enumerate([Layout(3, 3), Layout(2, 4, tensor=2), ONE_PROCESS], 1):
        flags = ["--resume"] if step > 1 else ["--save-every", 1]
        run = train(tmp_path, replace(job, steps=step), layout, *flags, output=output)
        assert "warning" not in run.stderr
    assert_matches(run, reference.train(job))
    shoal("export", output / "checkpoints" / "step-3", tmp_path / "exported")
    torch.testing.assert_close(read_weights(tmp_path / "exported"), run.weights, rtol=0, atol=0)


def adapter_for(base):
    """It adapts each linear layer of the language model, apart from the head and from most routers."""
    model = reference.load(base)
    # PEFT saves a long list of targets as suffixes, and on loading extends "down_proj" to the routed experts.
    has_shared_experts = any(name.endswith(".shared_experts") for name, _ in model.named_modules())
    if has_shared_experts or model.config.model_type in ("qwen2_moe", "qwen3_next"):
        return tiny_adapter(base)
    inside = set(model.get_decoder().modules())
    targets = [
        name
        for name, module in model.named_modules()
        if module in inside and type(module).__name__.endswith(("Linear", "Conv1D")) and "router" not in name
    ]
    return tiny_adapter(base, target_modules=targets)


@every_family("gpt2", "phi3", "gemma2", "qwen2_moe")
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_lora_trains_merges_and_generates(tmp_path, family):
    base = tiny_model(family)
    run = check_training(tmp_path, job_for(family, adapter=adapter_for(base)), SHARDED)
    shoal("export", run.output, tmp_path / "merged")
    merged = reference.saved_weights(reference.load(base, run.output).merge_and_unload())
    torch.testing.assert_close(read_weights(tmp_path / "merged"), merged)
    assert_generates_as(reference.load(base, run.output), run.output, PROMPTS)


@every_family()
@pytest.mark.filterwarnings("error:.*missing adapter keys", "ignore:fan_in_fan_out")
def test_peft_reads_a_new_adapter_that_was_trained_in_parts(tmp_path, family):
    run = train(tmp_path, job_for(family), split(family), "--lora-rank", 3)
    adapted = reference.load(tiny_model(family), run.output)
    torch.testing.assert_close(reference.saved_weights(adapted), run.weights)
    assert_generates_as(adapted, run.output, PROMPTS, "--tensor-parallel", 2)


@every_family()
def test_the_plan_counts_the_language_model(family):
    model = reference.load(tiny_model(family))
    weights = {*model.get_decoder().parameters(), *model.get_output_embeddings().parameters()}
    command = [SHOAL, "plan", "--model", tiny_model(family), "--seq-len", "64", "--json"]
    assert json.loads(subprocess.check_output(command))["parameters"] == sum(map(torch.numel, weights))


@every_family(*FAMILIES)
def test_generation_matches(family):
    assert not compare(tiny_model(family), PROMPTS, 20, "fp32", *CHUNKED).faults


@every_family("qwen2_moe", "phi3", "falcon_alibi", "gemma2")
def test_the_plain_forms_generate_the_same(family, monkeypatch):
    monkeypatch.setenv("SHOAL_KERNELS", "Plain")
    assert not compare(tiny_model(family), PROMPTS, 20, "fp32", *CHUNKED).faults


@every_family()
def test_a_gpu_generates_the_same(family, monkeypatch):
    for name, value in ON_A_DEVICE.items():
        monkeypatch.setenv(name, value)
    assert not compare(tiny_model(family), PROMPTS[1:3], 6, "fp32", *CHUNKED).faults


@every_family("gpt2", "falcon", "gemma2")
def test_tensor_parallel_generation(family):
    flags = [*CHUNKED, "--tensor-parallel", most_ranks(family)]
    assert not compare(tiny_model(family), PROMPTS, 12, "fp32", *flags).faults


@every_family("qwen3", "qwen2_moe", "phi", "opt", "falcon_alibi", "gemma2")
def test_a_reply_has_the_same_bits_alone_and_in_any_batch(family):
    model, half = tiny_model(family), ("--dtype", "fp16")
    together = generate(model, PROMPTS, 20, *half, *CHUNKED, "--threads", 2)
    alone = generate(model, PROMPTS[2:3], 20, *half, "--threads", 1)
    assert together.replies[2] == alone.replies[0]


@every_family("gpt2", "granitemoe")
def test_more_bits_come_nearer_to_the_unquantized_model(family):
    def first_logprobs(*flags):
        prompts = [random_ids(length, seed=length) for length in range(1, 22)]
        return [reply.logprobs[0] for reply in generate(tiny_model(family), prompts, 1, *flags).replies]

    def gap(kind):
        """The median, since rounding may send a token to other experts."""
        pairs = zip(first_logprobs("--quantize", kind), exact, strict=True)
        return statistics.median(abs(ours - theirs) for ours, theirs in pairs)

    exact = first_logprobs()
    int8, int4 = gap("int8"), gap("int4")
    assert 0 < int8 < 0.03 and int8 < int4 < 0.3
