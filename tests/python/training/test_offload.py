"""Where values rest changes no bit. Most of these run on the simulated device, or on a GPU."""

import contextlib
import functools
import itertools
import json
import os
import resource
import statistics
import subprocess
import time
from collections import Counter
from dataclasses import replace

import pytest
import reference
import torch
from conftest import SHOAL
from reference import ADAMW, MUON, Job, optimizer
from runs import (
    ON_A_DEVICE,
    ONE_PROCESS,
    SHARDED,
    Layout,
    Run,
    assert_identical,
    assert_matches,
    cases,
    train,
    train_arguments,
)
from tiny_models import ragged_rows, tiny_adapter, tiny_model

BF16 = {"bf16": {"enabled": True}}
# The first steps overflow, and so do some after the scale has doubled.
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 19, "loss_scale_window": 1, "hysteresis": 1}}
PRECISIONS = {"fp32": {}, "bf16": BF16, "fp16": FP16}
LAMB = optimizer("Lamb", **ADAMW["params"])

# The optimizer's keys, and the weights' device.
MODES = {
    "cpu": ({"device": "cpu"}, None),
    "cpu_unpinned_part": ({"device": "cpu", "pin_memory": False, "ratio": 0.6}, None),
    "nvme": ({"device": "nvme"}, None),
    "super": ({"device": "cpu", "super_offload": True}, None),
    "super_part": ({"device": "cpu", "super_offload": True, "ratio": 0.6, "cpuadam_cores_perc": 0.7}, None),
    "weights_cpu": (None, "cpu"),
    "all_cpu": ({"device": "cpu"}, "cpu"),
    "all_nvme": ({"device": "nvme", "buffer_count": 3}, "nvme"),
    "super_nvme": ({"device": "nvme", "super_offload": True}, "nvme"),
}


def sections(mode, folder):
    keys, weights = MODES[mode]
    named = {"offload_optimizer": keys, "offload_param": weights and {"device": weights}}
    return {
        name: section | ({"nvme_path": str(folder / "swap")} if section["device"] == "nvme" else {})
        for name, section in named.items()
        if section
    }


@functools.cache
def sometimes_clipped(family="llama_tied"):
    job = Job(tiny_model(family), clipping=0)
    return replace(job, clipping=statistics.median(reference.train(job).grad_norms))


def check_against_memory(scratch, job, layout, mode, *flags, env=ON_A_DEVICE, **options):
    # The simulated device's own bits depend on training's threads. Of three, a worker leaves it one.
    offloaded = env | {"OMP_NUM_THREADS": "3" if mode in ("super", "super_part") else "1"}
    run = train(scratch, job, layout, *flags, offload=sections(mode, scratch), env=offloaded, **options)
    assert_identical(run, train(scratch, job, layout, *flags, env=env | {"OMP_NUM_THREADS": "1"}, **options))
    assert not list(scratch.glob("swap/*"))
    return run


def every_case():
    for mode, stage, ranks in itertools.product(MODES, range(4), (1, 2, 3)):
        if stage == 3 or MODES[mode][1] is None:
            yield from ((mode, stage, ranks, precision) for precision in PRECISIONS)


@pytest.mark.parametrize(
    ("mode", "stage", "ranks", "precision"),
    cases(
        every_case(),
        usual=[
            ("cpu", 2, 1, "fp32"),
            ("cpu", 1, 3, "fp16"),
            ("cpu_unpinned_part", 3, 2, "bf16"),
            ("nvme", 0, 2, "fp32"),
            ("super", 3, 1, "fp16"),
            ("super_part", 2, 2, "fp32"),
            ("weights_cpu", 3, 1, "fp32"),
            ("all_cpu", 3, 1, "bf16"),
            ("all_nvme", 3, 3, "fp16"),
            ("super_nvme", 3, 1, "bf16"),
        ],
    ),
)
@pytest.mark.parametrize(
    "env",
    [ON_A_DEVICE, pytest.param({"SHOAL_ACCELERATOR": "cpu"}, marks=pytest.mark.exhaustive)],
    ids=["device", "cpu"],
)
def test_every_mode_gives_the_bits_of_the_run_in_memory(tmp_path, env, mode, stage, ranks, precision):
    job = sometimes_clipped()
    # A lone shard in memory adds micro-batches up in another order, which changes the last bit.
    layout = Layout(stage, ranks, accumulate=ranks > 1 or stage < 2)
    run = check_against_memory(tmp_path, job, layout, mode, config=PRECISIONS[precision], env=env)
    norms = [norm for norm in run.column("grad_norm") if norm is not None]
    assert min(norms) < job.clipping < max(norms)
    assert any(run.column("skipped")) == (precision == "fp16")


@pytest.mark.parametrize("mode", ["all_nvme", "super_nvme"])
def test_a_lone_rank_accumulates_on_disk(tmp_path, mode):
    job = sometimes_clipped("qwen2_moe")
    run = train(tmp_path, job, Layout(3, 1, accumulate=True), offload=sections(mode, tmp_path))
    assert_matches(run, reference.train(job))


@pytest.mark.parametrize(
    ("rule", "mode"),
    cases(
        itertools.product(["muon", "lamb", "lion", "adagrad", "sgd"], ["all_cpu", "all_nvme", "super"]),
        usual=[("muon", "all_nvme"), ("muon", "super"), ("lamb", "all_cpu")],
    ),
)
def test_every_rule_can_be_offloaded(tmp_path, rule, mode):
    named = {"muon": MUON, "lamb": LAMB}.get(rule) or optimizer(rule, lr=1e-3)
    job = Job(tiny_model("llama_biased"), named, steps=3, clipping=0)
    run = train(tmp_path, job, SHARDED, offload=sections(mode, tmp_path), env=ON_A_DEVICE)
    in_memory = train(tmp_path, job, SHARDED, env=ON_A_DEVICE)
    assert_matches(run, in_memory.trajectory(reference.saved_weights(reference.load(job.model))))


def test_frozen_and_split_weights_can_be_offloaded(tmp_path):
    model = tiny_model("qwen3")
    job = Job(model, adapter=tiny_adapter(model), steps=3)
    check_against_memory(tmp_path, job, Layout(3, 2, tensor=2), "all_nvme", "--activation-checkpointing")


def test_superoffload_keeps_just_the_updates_that_needed_no_clipping(tmp_path):
    job = replace(sometimes_clipped(), steps=16)
    run = check_against_memory(tmp_path, job, Layout(3, 1), "super")
    clipped = [norm > job.clipping for norm in run.column("grad_norm")]
    # After a clipped step it does not guess.
    pairs = list(itertools.pairwise([False, *clipped]))
    assert run.column("speculation_kept") == [float(pair == (False, False)) for pair in pairs]
    assert {(False, False), (False, True), (True, False)} <= set(pairs)


@pytest.mark.parametrize(("first", "second"), [("all_nvme", None), (None, "super_nvme")])
def test_a_checkpoint_does_not_record_where_values_rested(tmp_path, first, second):
    job, layout = sometimes_clipped(), Layout(3, 1)
    offloads = [mode and sections(mode, tmp_path) for mode in (first, second)]
    stopped = train(
        tmp_path, replace(job, steps=4), layout, "--save-every", 4, config=BF16, offload=offloads[0]
    )
    resumed = train(
        tmp_path, job, layout, "--resume", config=BF16, offload=offloads[1], output=stopped.output
    )
    assert_identical(resumed, train(tmp_path, job, layout, config=BF16))


@pytest.mark.skipif("SHOAL_TEST_RANKS" in os.environ, reason="only the simulated device counts")
def test_a_step_moves_only_gradients_down_and_weights_up(tmp_path):
    def counts(steps):
        path = tmp_path / f"counts-{steps}"
        env = ON_A_DEVICE | {"SHOAL_SIMULATED_COUNTS": str(path)}
        job = Job(tiny_model("llama_tied"), rows=ragged_rows(6), steps=steps)
        run = train(tmp_path, job, Layout(2, 1), config=BF16, offload=sections("cpu", tmp_path), env=env)
        return Counter(json.loads(path.read_text())), sum(map(torch.numel, run.weights.values()))

    (one, elements), (two, _) = counts(1), counts(2)
    step = two - one
    assert step["bytes to the host"] == pytest.approx(4 * elements, rel=0.02)
    assert step["bytes to the device"] == pytest.approx(2 * elements, rel=0.2)  # And the batch.
    assert step["update"] == 0


def swap_files_of(process):
    folder = f"/proc/{process.pid}/fd"
    return [path for name in os.listdir(folder) if "/swap/" in os.path.realpath(path := f"{folder}/{name}")]


@contextlib.contextmanager
def running(scratch, job, layout, steps=1, **options):
    """Gives the job's process and its run once it has taken some steps, and kills it afterwards."""
    arguments, output = train_arguments(scratch, job, layout, **options)
    metrics, command = output / "metrics.jsonl", [SHOAL, *map(str, arguments)]
    # SIGXFSZ stays ignored, as Python has it.
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, restore_signals=False) as process:
        try:
            while not (metrics.exists() and metrics.read_text().count("\n") >= steps):
                assert process.poll() is None, process.stderr.read()
                time.sleep(0.05)
            yield process, Run(output, "")
        finally:
            process.kill()


def swapping_without_end(scratch):
    job = Job(tiny_model("llama_tied"), steps=10**6)
    return running(scratch, job, Layout(3, 1), offload=sections("all_nvme", scratch))


def test_jobs_share_a_folder_and_a_killed_one_leaves_nothing(tmp_path):
    with swapping_without_end(tmp_path) as (other, _):
        check_against_memory(tmp_path, sometimes_clipped(), Layout(3, 1), "all_nvme", env={})
        assert len(swap_files_of(other)) == 1
    assert not list((tmp_path / "swap").iterdir())


def test_a_failing_disk_ends_the_run_and_is_named(tmp_path):
    with swapping_without_end(tmp_path) as (process, _):
        resource.prlimit(process.pid, resource.RLIMIT_FSIZE, (200_000, 200_000))
        assert process.wait(60) == 1
        assert f'cannot write the swap file in "{tmp_path}/swap"' in process.stderr.read()


def test_an_unusable_folder_is_refused(tmp_path):
    (tmp_path / "swap").touch()
    job = Job(tiny_model("llama_tied"))
    run = train(tmp_path, job, ONE_PROCESS, offload=sections("nvme", tmp_path), exit_code=2)
    assert f"{tmp_path}/swap" in run.stderr and "nvme_path" in run.stderr


@pytest.mark.heavy
def test_40_gb_of_state_trains_in_under_6_gb(tmp_path):
    sizes = {"hidden_size": 2560, "intermediate_size": 8192, "num_hidden_layers": 27, "vocab_size": 49152}
    config = {"model_type": "llama", "num_attention_heads": 20, "tie_word_embeddings": True} | sizes
    (model := tmp_path / "model").mkdir()
    (model / "config.json").write_text(json.dumps(config))
    job = Job(model, optimizer("AdamW", lr=1e-5), ragged_rows(1), batch=1, steps=100, clipping=1)
    options = {"offload": sections("all_nvme", tmp_path), "config": {"wall_clock_breakdown": True}}
    # Ended after three steps, as the finished model would need 10 GB more.
    with running(tmp_path, job, Layout(3, 1), steps=3, **options) as (process, run):
        assert os.stat(swap_files_of(process)[0]).st_size > 40e9
    print(*run.metrics, sep="\n")
    assert run.column("loss") == sorted(run.column("loss"), reverse=True)
    assert max(run.column("peak_memory_bytes")) < 6e9
