"""The parsers on inputs that were made to break them. Each must be accepted or refused quickly."""

import json
import os
import subprocess

import pytest
from conftest import SHOAL, driver
from fuzz import SEEDS, make_folder, write_inputs
from tiny_models import copy_with_config, tiny_model
from user_jobs import succeed


def outcomes(scratch, target, inputs):
    files = write_inputs(scratch / "inputs", inputs)
    printed = succeed(
        driver("replay_inputs"), target, make_folder(scratch / "model", target), *files, timeout=120
    )
    return [json.loads(line) for line in printed.splitlines()]


@pytest.mark.parametrize("target", SEEDS)
def test_the_fuzzer_starts_from_valid_inputs(tmp_path, target):
    assert set(outcomes(tmp_path, target, SEEDS[target]())) == {"accepted"}


def test_an_object_with_a_million_keys_does_not_hang(tmp_path):
    (config, *_) = SEEDS["model_config"]()
    wide = config | {"notes": dict.fromkeys(range(10**6), 0)}
    assert outcomes(tmp_path, "model_config", [wide]) == ["accepted"]


def multiplying(kind, key):
    step = {"type": "Replace", "pattern": {"Regex": "."}, "content": "abcd"}
    return {kind: {"type": "Sequence", key: [step] * 40}}


@pytest.mark.parametrize(
    ("target", "changes", "complaint"),
    [
        ("tokenizer", multiplying("normalizer", "normalizers"), "more than 64 times as long"),
        ("tokenizer", multiplying("decoder", "decoders"), "longer than 64 KiB"),
        ("mii", {"seed": -1e30}, "whole number"),
        ("model_config", {"pad_token_id": 1e30}, "whole number"),
        (
            "model_config",
            {"model_type": "qwen3_moe", "num_experts": 2, "num_experts_per_tok": 1, "mlp_only_layers": [0.5]},
            "whole number",
        ),
        ("model_config", {"num_hidden_layers": 2**24}, "at most 4096 layers"),
        (
            "model_config",
            {"model_type": "mixtral", "num_experts": 2**24, "num_experts_per_tok": 1},
            "262144 experts",
        ),
        ("manifest", {"files": [{"name": 1}]}, "not a manifest that Shoal wrote"),
    ],
)
def test_a_valid_file_with_harmful_values_is_refused(tmp_path, target, changes, complaint):
    (valid, *_) = SEEDS[target]()
    (outcome,) = outcomes(tmp_path, target, [valid | changes])
    assert complaint in outcome


@pytest.mark.parametrize(
    ("name", "make", "complaint"),
    [
        ("config.json", os.mkfifo, "is a pipe or a device"),
        ("config.json", lambda path: path.symlink_to("/dev/zero"), "is a pipe or a device"),
        ("config.json", lambda path: (path.write_text("{"), os.truncate(path, 2**40)), "more than 256.0 MiB"),
        ("model.safetensors", os.mkfifo, "is a pipe or a device"),
        ("chat_template.jinja", os.mkfifo, "is a pipe or a device"),
    ],
)
def test_an_endless_file_in_a_model_is_refused(tmp_path, name, make, complaint):
    model = copy_with_config(tiny_model("llama_tied"), tmp_path / "model")
    (model / name).unlink(missing_ok=True)
    make(model / name)
    words = [SHOAL, "generate", "--model", model, "--prompt", "a", "--chat"]
    done = subprocess.run(words, capture_output=True, text=True, timeout=60)
    assert done.returncode == 2 and name in done.stderr and complaint in done.stderr
