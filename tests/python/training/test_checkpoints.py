"""A run that is stopped and resumed is the run that was never stopped."""

import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import reference
import torch
from conftest import ROOT, SHOAL
from reference import MUON, Job, optimizer
from runs import (
    ONE_PROCESS,
    SHARDED,
    Layout,
    Run,
    assert_identical,
    assert_matches,
    assert_same_bits,
    cases,
    shoal,
    train,
    train_arguments,
)
from safetensors.torch import load_file
from tiny_models import ragged_rows, read_weights, tiny_model

BF16 = {"bf16": {"enabled": True}}
# The first steps overflow, and the scale doubles again within the run.
FP16 = {"fp16": {"enabled": True, "initial_scale_power": 20, "loss_scale_window": 2}}
WARM_UP = {"scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 8}}}
FIXTURE = ROOT / "tests" / "python" / "checkpoint_v1"


def shuffled(rule=reference.ADAMW):
    """Its epochs end with a short batch, and step 5 is in the middle of one."""
    return Job(tiny_model("llama_tied"), rule, rows=ragged_rows(21), steps=12)


def stop_after_five(scratch, job, layout, *flags, **options):
    return train(scratch, replace(job, steps=5), layout, "--save-every", 2, *flags, shuffle=True, **options)


def resume(scratch, job, layout, stopped, *flags, **options):
    return train(scratch, job, layout, "--resume", *flags, output=stopped.output, shuffle=True, **options)


def steps_saved(run):
    return sorted(path.name for path in (run.output / "checkpoints").iterdir())


@pytest.fixture(scope="module")
def five_steps(tmp_path_factory):
    return stop_after_five(tmp_path_factory.mktemp("five"), shuffled(), SHARDED)


@pytest.fixture
def stopped(five_steps, tmp_path):
    """A test's own copy of `shuffled()`, stopped on SHARDED."""
    return Run(shutil.copytree(five_steps.output, tmp_path / "stopped"), five_steps.stderr)


@pytest.mark.parametrize(
    ("rule", "config", "flags"),
    [
        (reference.ADAMW, WARM_UP, []),
        (reference.ADAMW, BF16, ["--freeze", "*.0.mlp.*"]),
        (reference.ADAMW, FP16 | WARM_UP, []),
        (reference.ADAMW, BF16, ["--lora-rank", 3, "--lora-dropout", 0.2, "--lora-train-full", "lm_head"]),
        (MUON, {}, []),
        pytest.param(optimizer("Lion", lr=1e-3), {}, [], marks=pytest.mark.exhaustive),
        (optimizer("SGD", lr=1e-2), {}, []),
        (optimizer("SGD", lr=1e-2, momentum=0.9, dampening=0.3), {}, []),
    ],
    ids=["adamw", "bf16_frozen", "fp16", "lora_dropout", "muon", "lion", "sgd", "sgd_momentum"],
)
def test_resuming_changes_no_bit(tmp_path, rule, config, flags):
    job, layout = shuffled(rule), ONE_PROCESS if rule["type"] == "SGD" else SHARDED
    unbroken = train(tmp_path, job, layout, *flags, config=config, shuffle=True)
    stopped = stop_after_five(tmp_path, job, layout, *flags, config=config)
    resumed = resume(tmp_path, job, layout, stopped, *flags, config=config)
    assert_identical(resumed, unbroken)
    assert resumed.column("lr") == unbroken.column("lr")
    assert "has changed" not in resumed.stderr
    if "fp16" in config:
        assert any(unbroken.column("skipped")[:5]) and not all(unbroken.column("skipped")[5:])
        assert resumed.column("loss_scale") == unbroken.column("loss_scale")


RULES = {"adamw": reference.ADAMW, "muon": MUON}
MOVES = {
    "gathered": (Layout(3, 3), ONE_PROCESS),
    "sharded": (Layout(0, 2), Layout(3, 3, True)),
    "replicated": (Layout(2, 2, True), Layout(0, 3)),
}


@pytest.mark.parametrize(
    ("rule", "move"),
    cases(
        itertools.product(RULES, MOVES),
        usual=[("adamw", "gathered"), ("muon", "sharded"), ("adamw", "replicated")],
    ),
)
def test_any_layout_resumes_any_other(tmp_path, rule, move):
    job, (first, second) = shuffled(RULES[rule]), MOVES[move]
    unbroken = train(tmp_path, job, ONE_PROCESS, shuffle=True)
    resumed = resume(tmp_path, job, second, stop_after_five(tmp_path, job, first))
    assert resumed.column("tokens") == unbroken.column("tokens")
    assert_matches(resumed, unbroken.trajectory(read_weights(job.model)))
    assert "warning" not in resumed.stderr


def test_a_split_holds_out_the_same_rows_after_resuming_on_other_ranks(tmp_path):
    rows, held = ragged_rows(50), [1, 6, 9, 28, 42]  # As tests/cpp/io/data/dataset_test.cpp has them.
    job = Job(tiny_model("llama_tied"), rows=rows, batch=18, steps=7)  # An epoch takes three steps.
    flags = ["--eval-split", 0.1, "--eval-every", "epoch", "--save-every", "epoch"]
    first = train(tmp_path, replace(job, steps=4), SHARDED, *flags)
    run = train(tmp_path, job, ONE_PROCESS, *flags, "--resume", output=first.output)
    assert steps_saved(run) == ["step-3", "step-4", "step-6", "step-7"] and "warning" not in run.stderr

    kept = [row for number, row in enumerate(rows) if number not in held]
    expected = reference.train(replace(job, rows=kept, eval_rows=[rows[number] for number in held]))
    assert_matches(run, expected)
    evaluated = {line["step"]: line["eval_loss"] for line in run.metrics if "eval_loss" in line}
    assert evaluated == pytest.approx(
        {step: expected.eval_losses[step - 1] for step in (3, 4, 6, 7)}, rel=1e-4
    )


def test_accumulation_adjusts_when_only_the_ranks_change(tmp_path):
    job = shuffled()
    stopped = stop_after_five(tmp_path, job, Layout(3, 2))
    derived = {"train_batch_size": "auto"}  # Still 3 rows a rank.
    resumed = resume(tmp_path, replace(job, batch=9), Layout(3, 3), stopped, config=derived)
    unbroken = train(tmp_path, job, ONE_PROCESS, shuffle=True)
    assert_matches(resumed, unbroken.trajectory(read_weights(job.model)))


def test_a_batch_size_that_is_stated_is_obeyed(tmp_path, stopped):
    stderr = resume(tmp_path, replace(shuffled(), batch=9), Layout(3, 3), stopped).stderr
    assert "batch has changed" in stderr and "at 9 rows a step" in stderr


def test_a_diverged_run_keeps_its_last_good_checkpoint(tmp_path):
    stopped = stop_after_five(tmp_path, shuffled(), SHARDED, "--keep-last", 1)
    wild = replace(shuffled(optimizer("AdamW", lr=1e30)), steps=7)
    assert "diverged" in resume(tmp_path, wild, SHARDED, stopped, "--keep-last", 1, exit_code=1).stderr
    assert steps_saved(stopped) == ["step-5"]


def test_a_run_removes_only_its_own_files_and_only_once_it_starts(tmp_path):
    job = replace(shuffled(), steps=5)
    stopped = stop_after_five(tmp_path, job, ONE_PROCESS)
    out = stopped.output
    mine = [out / "model-best.safetensors", out / "checkpoints" / "step-2-best"]
    for path in (*mine, out / "tokenizer.json"):
        path.write_text("{}")
    resume(tmp_path, job, ONE_PROCESS, stopped)
    assert (out / "tokenizer.json").exists()

    before = sorted(out.rglob("*"))
    unwritable = {"csv_monitor": {"enabled": True, "output_path": str(mine[0])}}
    train(tmp_path, job, ONE_PROCESS, "--overwrite", output=out, config=unwritable, exit_code=2)
    own = replace(job, model=out / "checkpoints" / "step-2")
    assert "own input" in train(tmp_path, own, ONE_PROCESS, "--overwrite", output=out, exit_code=2).stderr
    assert sorted(out.rglob("*")) == before

    train(tmp_path, job, ONE_PROCESS, "--overwrite", output=out)
    assert steps_saved(stopped) == ["step-2-best"] and mine[0].exists()


def test_a_checkpoint_is_a_model_folder_with_torchs_optimizer_state(tmp_path):
    job = Job(tiny_model("llama_tied"), steps=1, clipping=0)
    run = train(tmp_path, job, Layout(3, 3), "--save-every", 1)
    folder = run.output / "checkpoints" / "step-1"
    assert_same_bits(reference.saved_weights(reference.load(folder)), run.weights)
    model = reference.load(job.model)
    reference.mean_loss(model, job.rows[: job.batch]).backward()
    state = load_file(folder / "optimizer.safetensors")
    for name, weight in model.named_parameters():
        torch.testing.assert_close(state[f"{name}.exp_avg"], 0.2 * weight.grad, rtol=1e-3, atol=1e-7)


def test_an_adapters_checkpoint_leaves_the_base_model_out(tmp_path):
    stopped = stop_after_five(tmp_path, shuffled(), SHARDED, "--lora-rank", 2)
    assert all("lora_" in name for name in read_weights(stopped.output / "checkpoints" / "step-5"))
    assert "LoRA" in resume(tmp_path, shuffled(), SHARDED, stopped, exit_code=2).stderr


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) * 3 // 4] ^= 1
    path.write_bytes(data)


DAMAGE = {"flipped": flip_a_bit, "truncated": lambda path: os.truncate(path, 10), "missing": os.remove}


@pytest.mark.parametrize(
    ("name", "damage"),
    cases(
        itertools.product(["model.safetensors", "optimizer.safetensors", "manifest.json"], DAMAGE),
        usual=[
            ("model.safetensors", "truncated"),
            ("optimizer.safetensors", "flipped"),
            ("manifest.json", "missing"),
            ("manifest.json", "flipped"),
        ],
    ),
)
def test_a_damaged_checkpoint_is_named_and_passed_over(tmp_path, stopped, name, damage):
    job = shuffled()
    losses, newest = stopped.column("loss"), stopped.output / "checkpoints" / "step-5"
    DAMAGE[damage](newest / name)
    assert name in shoal("export", newest, tmp_path / "exported", exit_code=2)
    if name == "optimizer.safetensors":
        assert name in train(tmp_path, replace(job, model=newest), ONE_PROCESS, exit_code=2).stderr
    resumed = resume(tmp_path, replace(job, steps=5), SHARDED, stopped)
    assert f"step-5/{name}" in resumed.stderr and 'step-4"' in resumed.stderr
    assert resumed.column("loss") == losses
    shoal("export", newest, tmp_path / "exported")  # The step was taken and saved again.


def test_resume_never_starts_afresh_and_a_new_run_never_overwrites(tmp_path):
    job = shuffled()
    first = train(tmp_path, job, ONE_PROCESS)
    (first.output / "notes.txt").write_text("mine")
    before = {path: path.read_bytes() for path in first.output.iterdir()}
    assert "no checkpoint" in resume(tmp_path, job, SHARDED, first, exit_code=2).stderr
    assert "--overwrite" in train(tmp_path, job, SHARDED, output=first.output, exit_code=2).stderr
    train(
        tmp_path,
        replace(job, rows=[{"input_ids": [1, 999]}]),
        SHARDED,
        "--overwrite",
        output=first.output,
        exit_code=2,
    )
    assert {path: path.read_bytes() for path in first.output.iterdir()} == before

    second = train(
        tmp_path, replace(job, steps=2), SHARDED, "--overwrite", "--lora-rank", 2, output=first.output
    )
    assert second.column("step") == [1, 2]
    assert not (first.output / "config.json").exists() and (first.output / "notes.txt").exists()


def test_keep_last_and_resuming_a_finished_run(tmp_path):
    job = replace(shuffled(), steps=5)
    stopped = stop_after_five(tmp_path, job, SHARDED, "--keep-last", 2)
    assert steps_saved(stopped) == ["step-4", "step-5"]
    weights, metrics = stopped.weights, stopped.metrics
    os.remove(stopped.output / "model.safetensors")
    again = resume(tmp_path, job, ONE_PROCESS, stopped)
    assert_same_bits(again.weights, weights)
    assert again.metrics == metrics


def test_changed_settings_get_warnings(tmp_path, stopped):
    changed = Job(
        tiny_model("llama_tied"), optimizer("Lion", lr=1e-4), rows=ragged_rows(21), batch=2, steps=6
    )
    stderr = resume(tmp_path, changed, SHARDED, stopped, "--seed", 7, "--eval-split", 1).stderr
    for name in ("data", "optimizer", "lr", "seed", "batch", "eval_split"):
        assert f"{name} has changed" in stderr
    assert "no optimizer state" in stderr


@pytest.mark.parametrize(
    ("stop", "layout"),
    cases(
        itertools.product([signal.SIGTERM, signal.SIGINT], [ONE_PROCESS, SHARDED]),
        usual=[(signal.SIGINT, ONE_PROCESS), (signal.SIGTERM, SHARDED)],
    ),
    ids=str,
)
def test_a_signal_finishes_the_step_and_saves(tmp_path, stop, layout):
    arguments, output = train_arguments(tmp_path, replace(shuffled(), steps=10**6), layout, shuffle=True)
    with subprocess.Popen([SHOAL, *map(str, arguments)], stderr=subprocess.PIPE, text=True) as process:
        try:
            assert any(line.startswith("step 1/") for line in process.stderr)
            process.send_signal(stop)
            assert process.wait(timeout=60) == 128 + stop
        finally:
            process.kill()
    stopped = Run(output, "")
    assert steps_saved(stopped) == [f"step-{len(stopped.metrics)}"]
    job = replace(shuffled(), steps=len(stopped.metrics) + 2)
    assert_identical(resume(tmp_path, job, layout, stopped), train(tmp_path, job, layout, shuffle=True))


def test_a_failed_write_names_the_file_and_keeps_the_last_checkpoint(tmp_path):
    job = shuffled()
    stopped = stop_after_five(tmp_path, job, SHARDED, "--keep-last", 1)
    # Writing past a size limit fails as a full disk does. Shared memory counts as a file, so one rank runs.
    arguments, _ = train_arguments(tmp_path, job, ONE_PROCESS, output=stopped.output, shuffle=True)
    limited = ["bash", "-c", 'trap "" XFSZ; ulimit -f 300; exec "$@"', "-", SHOAL, *arguments]
    done = subprocess.run(
        [*map(str, limited), "--resume", "--keep-last", "1"], capture_output=True, text=True
    )
    assert done.returncode == 1 and "cannot write" in done.stderr and "optimizer.safetensors" in done.stderr
    assert steps_saved(stopped) == ["step-5"]
    assert_identical(resume(tmp_path, job, SHARDED, stopped), train(tmp_path, job, SHARDED, shuffle=True))


def test_a_few_kills_at_random_moments():
    subprocess.run(
        [sys.executable, ROOT / "tests" / "python" / "kill_and_resume.py", "8"], check=True, timeout=300
    )


def test_export_in_another_dtype_and_in_shards(tmp_path):
    stopped = stop_after_five(tmp_path, shuffled(), ONE_PROCESS, config=BF16)
    saved = stopped.output / "checkpoints" / "step-5"
    shoal("export", saved, tmp_path / "same")
    assert_same_bits(read_weights(tmp_path / "same"), stopped.weights)
    assert "--overwrite" in shoal("export", saved, tmp_path / "same", exit_code=2)

    shoal("export", saved, tmp_path / "wide", "--dtype", "fp32", "--max-shard-size", "50KB")
    assert len(list((tmp_path / "wide").glob("model-*.safetensors"))) > 2
    masters = load_file(saved / "model.safetensors")
    assert_same_bits(reference.saved_weights(reference.load(tmp_path / "wide")), masters)


def test_a_version_1_checkpoint_still_resumes(tmp_path):
    """The fixture is never regenerated. transformers and torch.optim say where its next steps lead."""
    output = shutil.copytree(FIXTURE, tmp_path / "out")
    saved = output / "checkpoints" / "step-2"
    rows = [json.loads(line) for line in (FIXTURE / "rows.jsonl").read_text().splitlines()]
    flags = ["--data", FIXTURE / "rows.jsonl", "--no-shuffle", "--dtype", "fp32", "--lr", 0.01]
    flags += ["--ranks", SHARDED.ranks]
    stderr = shoal(
        "train", "--model", saved, *flags, "--max-grad-norm", 0, "--steps", 3, "--resume", "--output", output
    )
    assert "step-2" in stderr

    model, state = reference.load(saved), load_file(saved / "optimizer.safetensors")
    adamw = torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0)
    for name, weight in model.named_parameters():
        adamw.state[weight] = {key: state[f"{name}.{key}"] for key in ("exp_avg", "exp_avg_sq")}
        adamw.state[weight]["step"] = torch.tensor(2.0)
    reference.mean_loss(model, rows[4:6]).backward()
    adamw.step()
    torch.testing.assert_close(read_weights(output), reference.saved_weights(model), rtol=0, atol=1e-5)


def test_an_output_folder_that_the_ranks_do_not_share_is_refused_at_once(tmp_path):
    arguments, _ = train_arguments(tmp_path, Job(tiny_model("qwen2")), Layout(1, 2), output="out")
    ranks = []
    for rank in range(2):
        (tmp_path / str(rank)).mkdir()
        env = os.environ | {"RANK": str(rank), "WORLD_SIZE": "2", "SHOAL_JOB": str(tmp_path)}
        command = [str(word) for word in (SHOAL, *arguments)]
        ranks.append(
            subprocess.Popen(command, cwd=tmp_path / str(rank), env=env, stderr=subprocess.PIPE, text=True)
        )
    errors = [rank.communicate(timeout=60)[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [2, 2]
    assert "a folder that all hosts share" in errors[0]
    assert not list((tmp_path / "0" / "out").iterdir())
