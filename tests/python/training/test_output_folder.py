"""A run, an export or a save removes only what Shoal wrote, only once there is better, and on any disk."""

import json
import os
import shutil
import signal
import subprocess
from unittest.mock import ANY

import pytest
from conftest import SHOAL, preloading
from make_deepspeed_checkpoints import FOLDER, MODEL
from runs import Run, assert_same_bits, shoal
from safetensors.torch import save_file
from small_runs import BASE, ENDLESS, after_each_kill, arguments, contents, masters, on_a_disk_of, training
from tiny_models import read_weights, tiny_model


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    output = tmp_path_factory.mktemp("finished")
    shoal(*arguments(output, 4, "--save-every", 2))
    return output


@pytest.fixture
def out(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "out")


def model_with(folder, **files):
    """BASE as a plain model folder, with more files."""
    shutil.copytree(BASE, folder, ignore=shutil.ignore_patterns("manifest.json", "optimizer*"))
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


def test_a_killed_overwrite_leaves_the_old_run_to_load_and_to_resume(out):
    before, metrics = contents(out), Run(out, "").metrics
    del before["report.html"]  # Each start writes it anew.
    with training(arguments(out, ENDLESS, "--overwrite")):
        pass
    assert {
        name: contents(out).get(name) for name in before if name != "metrics.jsonl"
    }.items() <= before.items()
    shoal(*arguments(out, 4, "--resume"))
    # The card has the name of the folder, which is a copy.
    assert (
        contents(out) == before | {"report.html": ANY, "README.md": ANY} and Run(out, "").metrics == metrics
    )


def test_overwriting_keeps_the_users_files(out):
    mine = {
        "vocab.json",
        "checkpoints/step-1/notes.txt",
        "checkpoints/step-2/notes.txt",
        "checkpoints/step-4/a/b",
    }
    for name in mine:
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_text("mine")
    shoal(*arguments(out, 2, "--overwrite", "--save-every", 1, "--lora-rank", 2))
    assert all((out / name).read_text() == "mine" for name in mine)
    assert not list(out.rglob("model.safetensors")) and not list(out.rglob("config.json"))
    assert "passing over" not in shoal(*arguments(out, 3, "--resume", "--keep-last", 1, "--lora-rank", 2))
    assert {name for name in contents(out) if "/" in name and "step-3" not in name} == mine - {"vocab.json"}


@pytest.mark.parametrize("name", ["generation_config.json", "model.safetensors", "metrics.jsonl"])
def test_a_users_file_that_is_in_the_way_is_refused(out, name):
    if name == "model.safetensors":
        save_file(
            {key: value.clone() for key, value in read_weights(out).items()}, out / name, {"format": "pt"}
        )
    else:
        (out / name).write_text('{"step": 1}\n')
    before = contents(out)
    assert name in shoal(*arguments(out, 1, "--overwrite"), exit_code=2)
    if name != "metrics.jsonl":
        assert name in shoal("export", BASE, out, "--overwrite", exit_code=2)
    assert contents(out) == before


@pytest.mark.exhaustive
def test_a_file_that_appears_during_the_run_is_kept_and_so_is_the_result(tmp_path):
    (tmp_path / "print.json").write_text('{"steps_per_print": 1}')
    # The run cannot end before its lines are read, since they are more than a pipe holds.
    with training(arguments(tmp_path, 1000, "--config", tmp_path / "print.json")) as process:
        (tmp_path / "config.json").write_text("mine")
        assert "config.json.kept" in process.stderr.read() and process.wait(timeout=60) == 0
    assert (tmp_path / "config.json.kept").read_text() == "mine"
    assert json.loads((tmp_path / "config.json").read_text())["model_type"]


def test_inputs_are_safe_behind_links(tmp_path, out):
    links = tmp_path / "links"
    links.mkdir()
    for name in ("config.json", "model.safetensors"):
        (links / name).symlink_to(out / name)
    before = contents(out)
    assert "own input" in shoal(*arguments(out, 1, "--overwrite", model=links), exit_code=2)
    assert "own input" in shoal("export", links, out, "--overwrite", "--dtype", "bf16", exit_code=2)
    assert contents(out) == before


def test_a_link_cannot_bring_a_private_file_into_the_result(tmp_path):
    model = model_with(tmp_path / "model")
    (tmp_path / "key").write_text("secret")
    (model / "vocab.json").symlink_to(tmp_path / "key")
    assert "vocab.json" in shoal(*arguments(tmp_path / "out", 1, model=model), exit_code=2)


def test_a_model_whose_files_are_all_links_into_a_store_is_taken(tmp_path):
    model = model_with(tmp_path / "model", **{"merges.txt": "a b"})
    for number, file in enumerate(list(model.iterdir())):
        file.symlink_to(file.rename(tmp_path / str(number)))
    shoal("export", model, tmp_path / "out")
    assert (tmp_path / "out" / "merges.txt").read_text() == "a b"


def test_a_result_holds_only_its_own_files(tmp_path):
    templates = {"chat_template.json": "{}", "additional_chat_templates/tool_use.jinja": "old"}
    model, out = model_with(tmp_path / "model", **templates, **{"merges.txt": "a b"}), tmp_path / "out"
    shoal("export", model, out, "--max-shard-size", "2KB")
    (tmp_path / "new.jinja").write_text("new")
    shoal(
        *arguments(
            out, 1, "--overwrite", "--save-every", 1, "--chat-template", tmp_path / "new.jinja", model=model
        )
    )
    own = {"config.json", "generation_config.json", "model.safetensors", "checkpoints", "metrics.jsonl"}
    own |= {"README.md", "report.html"}
    assert {path.name for path in out.iterdir()} == own | {"chat_template.jinja", "merges.txt"}
    (model / "merges.txt").unlink()
    shoal(*arguments(out, 2, "--resume", "--chat-template", tmp_path / "new.jinja", model=model))
    assert {path.name for path in out.iterdir()} == own | {"chat_template.jinja"}

    # An adapter's template is not mixed with those of its base.
    flags = ["--lora-rank", 1, "--chat-template", tmp_path / "new.jinja"]
    shoal(*arguments(tmp_path / "adapter", 1, *flags, model=model))
    shoal("export", tmp_path / "adapter", out, "--overwrite")
    assert {path.name for path in out.iterdir()} == own | {"chat_template.jinja"}


def test_the_folders_of_release_0_1_can_be_replaced(tmp_path):
    """Its weights list no files, and a kill could leave a checkpoint under a hidden name."""
    exported = model_with(tmp_path / "exported", **{"merges.txt": "of another base"})
    shoal("export", BASE, exported, "--overwrite", "--dtype", "bf16")
    assert [path.name for path in exported.glob("merges*")] == ["merges.txt.kept"]
    assert (exported / "model.safetensors").stat().st_size < (BASE / "model.safetensors").stat().st_size
    run = model_with(tmp_path / "run")
    shutil.copytree(BASE, run / "checkpoints" / ".shoal-outgoing")
    assert 'step-2"' in shoal(*arguments(run, 3, "--resume"))


@pytest.mark.parametrize(
    "cases", [slice(2), pytest.param(slice(2, None), marks=pytest.mark.exhaustive)], ids=["plain", "others"]
)
def test_a_disk_is_refused_before_the_first_step_if_and_only_if_it_is_too_small(tmp_path, cases):
    model, small = tiny_model("llama_tied"), tmp_path / "small"
    shoal(*arguments(tmp_path / "out", 1, "--save-every", 1, model=model))
    result, checkpoint = (
        sum(-(-file.stat().st_size // 4096) * 4096 for file in folder.iterdir() if file.is_file())
        for folder in (tmp_path / "out", tmp_path / "out" / "checkpoints" / "step-1")
    )
    for words, needed in [
        (arguments(small, 5, model=model), result),
        (arguments(small, 5, "--save-every", 2, model=model), 3 * checkpoint + result),
        (arguments(small, 5, "--save-every", 1, "--keep-last", 2, model=model), 3 * checkpoint),
        (["export", model, small], result - (tmp_path / "out" / "report.html").stat().st_size),
    ][cases]:
        refused = on_a_disk_of(0.93 * needed, small, words)
        assert refused.returncode == 2 and "disk space" in refused.stderr and "step 1/" not in refused.stderr
        assert on_a_disk_of(1.07 * needed, small, words).returncode == 0
    assert on_a_disk_of(result / 2, small, arguments(small, 5, "--lora-rank", 1, model=model)).returncode == 0


def test_an_open_ended_run_stops_at_the_last_checkpoint_that_fits(tmp_path):
    done = on_a_disk_of(4 << 20, tmp_path, arguments(tmp_path, ENDLESS, "--save-every", 1))
    saved, error = [line for line in done.stderr.splitlines() if "report.html" not in line][-2:]
    assert done.returncode == 1 and saved.startswith("Saved") and "--keep-last" in error


def test_an_open_ended_run_needs_no_room_for_all_its_metrics(tmp_path):
    with training(arguments(tmp_path, 2 * 10**9)):
        pass


def test_failed_writes_of_metrics_monitors_and_logs_end_nothing(tmp_path):
    monitors = {"csv_monitor": {"enabled": True}, "tensorboard": {"enabled": True}, "steps_per_print": 1}
    (tmp_path / "ds.json").write_text(json.dumps(monitors))
    out = tmp_path / "out"
    (out / "DeepSpeedJobName").mkdir(parents=True)
    (out / "DeepSpeedJobName" / "Train_Samples_lr.csv").symlink_to("/dev/full")
    # The limit is in KiB. The model and the checkpoint stay below it, and the growing files do not.
    limited = ["bash", "-c", 'ulimit -f 16; exec "$@" 2>"$0"', tmp_path / "log", SHOAL]
    words = arguments(out, 200, "--config", tmp_path / "ds.json", "--save-every", 200)
    assert subprocess.run([*limited, *words], timeout=60).returncode == 0
    assert_same_bits(read_weights(out), masters(out / "checkpoints" / "step-200"))
    steps = Run(out, "").column("step")
    assert 20 < len(steps) < 200 and steps == list(range(1, len(steps) + 1))
    assert (tmp_path / "log").read_text().count("metrics.jsonl") == 1


@pytest.fixture(scope="module")
def nfs(tmp_path_factory):
    """The variables that put a process on the disk of rough_disk.c."""
    return preloading("rough_disk", tmp_path_factory.mktemp("nfs"))


KILLS = pytest.mark.parametrize(
    "kills",
    [
        {},
        pytest.param({"EVERY_CHANGE": "1"}, marks=pytest.mark.exhaustive),
        pytest.param({"EVERY_CHANGE": "1", "CAN_EXCHANGE": "1"}, marks=pytest.mark.exhaustive),
    ],
    ids=["renames", "everything", "local_disk"],
)


@pytest.mark.unsanitized
def test_a_stopped_export_or_import_leaves_nothing_behind(tmp_path, out, nfs):
    before, new = contents(out), tmp_path / "new"
    for number, words in [
        (signal.SIGINT, ["export", BASE, out, "--overwrite"]),
        (signal.SIGHUP, ["export", BASE, new]),
        (signal.SIGTERM, ["import", FOLDER / "stage1", "--model", MODEL, "--output", new]),
    ]:
        shoal(*words, env=nfs | {"SIGNAL": str(int(number))}, exit_code=128 + number)
        assert contents(out) == before and not new.exists()


@pytest.mark.parametrize(("stop", "ranks"), [(signal.SIGINT, 1), (signal.SIGHUP, 1), (signal.SIGTERM, 2)])
def test_a_run_that_is_stopped_while_it_loads_leaves_no_lock(tmp_path, out, stop, ranks):
    before, rows = contents(out), tmp_path / "rows"
    os.mkfifo(rows)
    words = arguments(out, 8, "--overwrite", "--ranks", ranks, data=rows)
    with subprocess.Popen([SHOAL, *map(str, words)]) as process:
        try:
            with rows.open("w"):  # Returns once the run is waiting for its rows.
                assert (out / ".shoal-lock").exists()
                process.send_signal(stop)
                assert process.wait(timeout=60) in (-stop, 128 + stop)
        finally:
            process.kill()
    assert not (out / ".shoal-lock").exists()
    assert contents(out) == before


def test_files_of_settings_may_be_pipes_on_several_ranks(tmp_path):
    script = """
        "$@" --config <(echo '{"train_batch_size": 6}') --chat-template <(printf '{{ messages }}') \\
            --lora_config=<(echo '{"r": 3, "target_modules": "all-linear"}')
    """
    words = arguments(tmp_path, 1, "--ranks", 2)
    subprocess.run(["bash", "-c", script, "bash", SHOAL, *words], check=True, timeout=60)
    assert "global_batch: `6`" in (tmp_path / "README.md").read_text()
    assert json.loads((tmp_path / "adapter_config.json").read_text())["r"] == 3
    assert (tmp_path / "chat_template.jinja").read_text() == "{{ messages }}"


@pytest.mark.unsanitized
def test_a_second_run_is_kept_out_on_nfs(tmp_path, nfs):
    with training(arguments(tmp_path, ENDLESS), env=nfs):
        assert "another run" in shoal(*arguments(tmp_path, 1, "--overwrite"), env=nfs, exit_code=2)


@pytest.mark.unsanitized
@pytest.mark.exhaustive
@KILLS
def test_no_kill_during_an_export_leaves_less_than_one_whole_model(tmp_path, nfs, kills):
    old, new, out = tmp_path / "old", tmp_path / "new", tmp_path / "out"
    shoal("export", BASE, old, "--dtype", "bf16")
    words = ["export", str(BASE), "--overwrite", "--max-shard-size", "3KB"]
    shoal(*words, new)
    for change in after_each_kill(old, out, [*words, out], nfs | kills):
        shown = {name: checksum for name, checksum in contents(out).items() if not name.startswith(".")}
        if shown not in (contents(old), contents(new)):
            assert "config.json" not in shown, change
            shoal("export", out, tmp_path / "again", "--overwrite")
            assert_same_bits(read_weights(tmp_path / "again"), read_weights(new))


@pytest.mark.unsanitized
@KILLS
def test_no_kill_while_a_checkpoint_is_replaced_loses_it(tmp_path, nfs, kills):
    start, out = tmp_path / "start", tmp_path / "out"
    shutil.copytree(BASE, start / "checkpoints" / "step-2")
    (start / "checkpoints" / "step-2" / "notes.txt").write_text("mine")
    words = arguments(out, 2, "--overwrite", "--save-every", 2)
    for change in after_each_kill(start, out, words, nfs | kills):
        assert 'step-2"' in shoal(*arguments(out, 2, "--resume")), change
        assert (out / "checkpoints" / "step-2" / "notes.txt").exists() and not list(out.rglob(".shoal-*"))


@pytest.mark.unsanitized
def test_a_long_run_saves_without_being_asked_and_clears_up_at_its_end(tmp_path, nfs):
    slow = nfs | {"CLOCK_JUMP": "60"}
    assert shoal(*arguments(tmp_path / "whole", 20), env=slow).count("Saved") > 1
    assert not list(tmp_path.glob("whole/checkpoints/*"))
    with training(arguments(tmp_path / "killed", ENDLESS), env=slow) as process:
        assert any(line.startswith("Saved") for line in process.stderr)
    assert "newest checkpoint" in shoal("export", tmp_path / "killed", tmp_path / "exported")
