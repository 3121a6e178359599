"""The token cache never changes a result, and leaves nothing behind when a run fails."""

import json
import os
import resource
import shutil
import signal
import subprocess

import pytest
from conftest import SHOAL, driver
from runs import Run
from test_data import ONE_ROUND, STOCK_TEMPLATE, model  # noqa: F401
from tiny_models import ragged_rows, tiny_model, write_rows

# ruff: noqa: F811


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SHOAL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "cache" / "tokens"))
    return tmp_path / "cache" / "tokens"


def dump(folder, data, template="", train_on="responses"):
    return [driver("dump_data"), "samples", folder, "4096", template, train_on, data]


def edit_json(path, change):
    contents = json.loads(path.read_text()) if path.exists() else {}
    change(contents)
    path.write_text(json.dumps(contents))


def test_whatever_changes_the_tokens_gives_a_new_entry(model, cache, tmp_path):
    folder = shutil.copytree(model.folder, tmp_path / "model")
    data, given = tmp_path / "rows.jsonl", tmp_path / "given.jinja"
    write_rows(data, [{"messages": ONE_ROUND}, {"text": "The harbour of Port Wendle"}])
    seen = []

    def is_new(**options):
        output = subprocess.run(dump(folder, data, **options), capture_output=True, check=True).stdout
        seen.append(json.dumps([row["labels"] + row["ids"] for row in json.loads(output)["rows"]]))
        assert len(list(cache.iterdir())) == len(set(seen))
        return seen.count(seen[-1]) == 1

    assert is_new() and not is_new()
    assert is_new(train_on="all")
    for word in ("one", "two"):
        given.write_text(word + STOCK_TEMPLATE)
        assert is_new(template=given)
    (folder / "chat_template.jinja").write_text("three" + STOCK_TEMPLATE)
    assert is_new()
    edit_json(folder / "tokenizer.json", lambda file: file["model"].update(merges=[]))
    assert is_new()
    edit_json(folder / "tokenizer_config.json", lambda file: file.update(eos_token="<s>"))
    assert is_new()
    edit_json(folder / "added_tokens.json", lambda file: file.update({"harbour": 600}))
    assert is_new()


def test_an_entry_repeats_what_the_readers_said_under_the_new_names(model, cache, tmp_path):
    for name in ("first", "second"):
        table, blank = tmp_path / f"{name}.csv", tmp_path / f"{name}.txt"
        table.write_text("Harbour notes\n\ntext,source\nThe tide is out.,log\n")
        blank.write_text("\n")
        words = [*dump(model.folder, table), blank]
        said = subprocess.run(words, capture_output=True, text=True, check=True).stderr
        assert said.count(f'"{table}": the header is on line 3') == 1
        assert said.count(f'warning: "{blank}" is empty') == 1
        assert len(list(cache.iterdir())) == 1


def test_a_file_that_changes_while_it_is_read_is_not_cached(cache, tmp_path):
    data = tmp_path / "rows.jsonl"
    original = '{"input_ids": [1, 2]}\n' * 5000
    data.write_text(original)
    with subprocess.Popen(dump(tmp_path, data), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        with data.open("r+") as file:
            while process.poll() is None:
                os.pwrite(file.fileno(), b"3", original.index("1"))
                os.pwrite(file.fileno(), b"1", original.index("1"))
        assert process.returncode == 0 and b"changed while it was read" in process.stderr.read()
    assert not list(cache.iterdir())


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_while_tokenizing_leaves_nothing(cache, tmp_path, number):
    with subprocess.Popen(dump(tmp_path, "-"), stdin=subprocess.PIPE) as process:
        # A pipe holds far less than this, so the program is reading by the time that the write returns.
        process.stdin.write(b'{"input_ids": [1, 2]}\n' * 20_000)
        process.stdin.flush()
        process.send_signal(number)
        assert process.wait(timeout=60) == -number
    assert not list(cache.iterdir())


def test_a_full_disk_is_an_error_with_the_remedy(cache, tmp_path):
    def limit_files():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    data = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1, 2]}] * 100)
    done = subprocess.run(dump(tmp_path, data), capture_output=True, text=True, preexec_fn=limit_files)
    assert done.returncode == 1 and str(cache) in done.stderr and "set SHOAL_CACHE" in done.stderr
    assert not list(cache.iterdir())


def test_the_cache_is_in_the_usual_place(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"input_ids": [1, 2]}])
    env = {name: value for name, value in os.environ.items() if name not in ("SHOAL_CACHE", "XDG_CACHE_HOME")}
    for variables, place in [
        ({"HOME": tmp_path / "a", "XDG_CACHE_HOME": "relative"}, "a/.cache/shoal/tokens"),
        ({"HOME": tmp_path / "a", "XDG_CACHE_HOME": tmp_path / "b"}, "b/shoal/tokens"),
    ]:
        subprocess.run(dump(tmp_path, data), env=env | variables, capture_output=True, check=True)
        assert len(list((tmp_path / place).iterdir())) == 1


def test_pipes_train_and_resume_on_several_ranks_as_the_file_does(cache, tmp_path):
    folder = tiny_model("llama_tied")
    write_rows(tmp_path / "rows.jsonl", ragged_rows(12))

    def train(output, words):
        command = f"{SHOAL} train --model {folder} --output {output} --dtype fp32 --lr 1e-3 --save-every 1 "
        command += f"--schedule constant --ranks 2 --micro-batch 2 {words}"
        done = subprocess.run(
            ["bash", "-c", command], cwd=tmp_path, capture_output=True, text=True, timeout=200
        )
        assert done.returncode == 0, done.stderr
        return Run(tmp_path / output, done.stderr)

    expected = train("file", "--steps 2 --data rows.jsonl --eval-data rows.jsonl")
    train("piped", "--steps 1 --data - < <(cat rows.jsonl)")
    piped = train("piped", "--steps 2 --resume --data <(cat rows.jsonl) --eval-data <(cat rows.jsonl)")
    assert piped.column("loss") == expected.column("loss")
    assert piped.metrics[-1]["eval_loss"] == expected.metrics[-1]["eval_loss"]
    assert len(list(cache.iterdir())) == 1
