"""The path that a GPU takes, on the simulated device of tests/simulated_device."""

import json
import os
import subprocess
from collections import Counter

import pytest
import reference
from conftest import SHOAL
from reference import MUON, Job, optimizer
from runs import ONE_PROCESS, SHARDED, Layout, assert_matches, assert_same_change, assert_same_metrics, train
from tiny_models import ragged_rows, tiny_adapter, tiny_model

from bench.generation import generate
from bench.parity.compare import compare

BASIC = {"SHOAL_SIMULATED_BASIC": "1"}
BF16 = {"bf16": {"enabled": True}}
PROMPTS = [row["input_ids"] for row in ragged_rows(5)]


def aligned(family, **overrides):
    """Widths that flash attention and grouped products accept."""
    widths = {"hidden_size": 48, "head_dim": 8, "intermediate_size": 24, "moe_intermediate_size": 16}
    return tiny_model(family, **widths | overrides)


@pytest.fixture
def counts(tmp_path, monkeypatch):
    """Chooses the device. Gives a function that returns what all ranks have counted since its last call."""
    path = tmp_path / "counts.jsonl"
    monkeypatch.setenv("SHOAL_ACCELERATOR", "simulated")
    monkeypatch.setenv("SHOAL_SIMULATED_COUNTS", str(path))

    def take():
        lines = path.read_text().splitlines()
        path.unlink()
        return sum((Counter(json.loads(line)) for line in lines), Counter())

    return take


@pytest.mark.parametrize(
    ("family", "layout", "flags", "env"),
    [
        ("llama_tied", ONE_PROCESS, [], {}),
        ("qwen3", Layout(2, 3, accumulate=True), ["--activation-checkpointing"], {}),
        ("qwen2_moe", SHARDED, [], {}),
        ("granitemoe", Layout(1, 2), [], BASIC),
        ("gpt2", Layout(0, 2), [], {"SHOAL_KERNELS": "plain"}),
        ("falcon_alibi", ONE_PROCESS, [], {}),
        ("gemma2", Layout(1, 2), [], {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_training_matches(tmp_path, counts, family, layout, flags, env):
    job = Job(tiny_model(family), steps=3)
    assert_matches(train(tmp_path, job, layout, *flags, env=env), reference.train(job))
    counted = counts()
    assert counted["allocations"] > 0
    assert (counted["update"] > 0) == ("SHOAL_KERNELS" not in env)


def test_gathers_and_reductions_run_on_the_side_stream(tmp_path, counts):
    train(tmp_path, Job(tiny_model("llama_tied"), steps=1), SHARDED)
    counted = counts()
    queued = counted["collectives on the side stream"]
    assert queued > 0
    assert counted["waits of the side stream"] == counted["waits of the main stream"] >= queued


def test_tensor_parallel_lora_matches(tmp_path, counts):
    model = tiny_model("qwen3")
    job = Job(model, adapter=tiny_adapter(model), steps=3)
    run = train(tmp_path, job, Layout(3, 2, tensor=2))
    assert_matches(run, reference.train(job))
    assert counts()["collectives on the main stream"] > 0


def check_bf16_against_the_cpu(tmp_path, family):
    # Every token takes every expert, so that no rounding reverses a choice.
    experts = {"qwen2_moe": 7, "granitemoe": 6, "gpt_oss": 5}.get(family)
    model = aligned(family, num_experts_per_tok=experts) if experts else aligned(family)
    job = Job(model, optimizer("SGD", lr=0.5), steps=2)
    on_cpu = train(tmp_path, job, SHARDED, config=BF16, env={"SHOAL_ACCELERATOR": "cpu"})
    expected = on_cpu.trajectory(reference.train(job).start)
    run = train(tmp_path, job, SHARDED, config=BF16)
    assert_same_metrics(run, expected, tolerance=2e-2)
    assert_same_change(run.weights, expected, tolerance=0.1)


@pytest.mark.skipif("SHOAL_TEST_RANKS" not in os.environ, reason="needs a GPU")
@pytest.mark.parametrize("family", ["mistral", "qwen2_moe", "granitemoe", "gpt_oss"])
def test_the_chosen_gpus_own_fast_forms(tmp_path, family):
    check_bf16_against_the_cpu(tmp_path, family)
    assert not compare(aligned(family), PROMPTS, 20, "bf16", "--max-batch-tokens", 29).faults


@pytest.mark.parametrize("family", ["qwen2_moe", "granitemoe"])
def test_the_fast_forms_train_as_the_cpu_does(tmp_path, counts, family):
    check_bf16_against_the_cpu(tmp_path, family)
    counted = counts()
    assert (
        min(
            counted[name]
            for name in ("aten::_flash_attention_backward", "aten::_grouped_mm", "wide products")
        )
        > 0
    )


def test_capped_scores_never_reach_flash_attention(tmp_path, counts):
    check_bf16_against_the_cpu(tmp_path, "gemma2")
    assert not compare(aligned("gemma2"), PROMPTS, 20, "bf16", "--max-batch-tokens", 29).faults
    counted = counts()
    assert counted["aten::_flash_attention_forward"] == 0 < counted["attend_cached"]


@pytest.mark.parametrize(
    "rule", [pytest.param(reference.ADAMW, marks=pytest.mark.exhaustive), MUON], ids=["adamw", "muon"]
)
def test_a_step_waits_and_copies_no_more_for_a_deeper_model(tmp_path, counts, rule):
    def cost_of_a_step(layers):
        totals = []
        for steps in (1, 2):
            train(
                tmp_path,
                Job(aligned("mixtral", num_hidden_layers=layers), rule, steps=steps),
                ONE_PROCESS,
                config=BF16,
            )
            totals.append(counts())
        return totals[1] - totals[0]

    shallow, deep = cost_of_a_step(1), cost_of_a_step(3)
    assert 0 < deep["synchronizations"] == shallow["synchronizations"] <= 3
    # Only the loss and one number for each tensor: 22 in a block, and 3 outside.
    assert deep["bytes to the host"] <= 8 * (3 * 22 + 3 + 1)


def test_a_checkpoint_moves_between_the_device_and_the_cpu(tmp_path, counts):
    model, output = tiny_model("qwen2"), tmp_path / "out"
    train(tmp_path, Job(model, MUON, steps=2), SHARDED, "--save-every", 2, output=output)
    train(
        tmp_path,
        Job(model, MUON, steps=3),
        ONE_PROCESS,
        "--resume",
        output=output,
        env={"SHOAL_ACCELERATOR": "cpu"},
    )
    run = train(tmp_path, Job(model, MUON, steps=4), Layout(1, 3), "--resume", output=output)
    assert_matches(run, reference.train(Job(model, MUON, steps=4)))
    assert run.metrics[-1]["peak_device_bytes"] > 0
    assert counts()["update"] > 0


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen2_moe", []),
        ("phi", []),
        ("falcon_alibi", []),
        ("gemma2", []),
        ("smollm3", []),
        ("qwen3", ["--tensor-parallel", 2]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_generation_matches(counts, family, flags):
    assert not compare(tiny_model(family), PROMPTS, 20, "fp32", "--max-batch-tokens", 29, *flags).faults
    assert counts()["attend_cached"] > 0


def test_a_head_size_that_the_kernel_cannot_take_gets_the_plain_form(counts):
    assert not compare(tiny_model("gpt2"), PROMPTS, 20, "fp32", "--max-batch-tokens", 29).faults
    counted = counts()
    assert counted["attend_cached"] == 0 < counted["allocations"]


def test_the_fast_forms_generate_and_wait_once_a_pass(counts):
    model = aligned("mixtral")
    result = compare(model, PROMPTS, 20, "bf16", "--max-batch-tokens", 29)
    assert not result.faults
    counted = counts()
    assert (
        min(
            counted[name] for name in ("aten::_flash_attention_forward", "aten::_grouped_mm", "attend_cached")
        )
        > 0
    )
    one_pass = generate(model, PROMPTS[:1], 1, "--dtype", "bf16").stats["passes"]
    extra_waits = counted["synchronizations"] - counts()["synchronizations"]
    assert extra_waits <= result.generated.stats["passes"] - one_pass


def test_flash_attention_takes_prompts_whose_first_blocks_were_freed(counts):
    assert not compare(aligned("mistral"), PROMPTS[:1], 3, "fp16", "--max-batch-tokens", 19).faults
    assert counts()["aten::_flash_attention_forward"] > 0


def test_decoding_waits_for_no_expert_without_grouped_products(counts):
    waits = []
    for new_tokens in (1, 9):
        assert not compare(aligned("mixtral"), [[5]], new_tokens, "fp16").faults
        waits.append(counts()["synchronizations"])
    assert waits[1] - waits[0] == 8


def test_what_the_device_cannot_do_is_refused(tmp_path, counts):
    job = Job(tiny_model("llama_tied"), batch=9)
    assert (
        "cannot compute in bf16; pass --dtype fp16"
        in train(tmp_path, job, ONE_PROCESS, config=BF16, env=BASIC, exit_code=2).stderr
    )
    assert "9 ranks on this host but 8 GPUs" in train(tmp_path, job, Layout(0, 9), exit_code=2).stderr


def report(**env):
    done = subprocess.run([SHOAL, "report"], env=os.environ | env, capture_output=True, text=True, check=True)
    return dict(line.split(": ", 1) for line in done.stdout.splitlines()[1:])


def test_the_report_says_what_is_usable_and_why():
    lines = report(SHOAL_ACCELERATOR="simulated")
    assert lines["accelerator"] == 'simulated, because SHOAL_ACCELERATOR is "simulated"'
    assert "collectives by simulated" in lines["simulated"]
    assert "through the host" in report(SHOAL_ACCELERATOR="simulated", **BASIC)["simulated"]
    assert {"cpu", "cuda", "xpu", "mpi", "shared memory"} <= lines.keys()


def test_a_gpu_that_cannot_be_used_is_never_replaced_by_the_cpu(tmp_path):
    env = {"SHOAL_ACCELERATOR": "cuda", "CUDA_VISIBLE_DEVICES": ""}
    assert report(**env)["cuda"].startswith("not usable (none is visible)")
    stderr = train(tmp_path, Job(tiny_model("llama_tied")), ONE_PROCESS, env=env, exit_code=2).stderr
    assert "cannot use cuda" in stderr
    assert "SHOAL_ACCELERATOR=cpu" in stderr
