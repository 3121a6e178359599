"""What an earlier release read and wrote still gives what it gave then. Its files are never regenerated."""

import json

import pytest
from conftest import ROOT
from runs import MOST_RANKS, Run, shoal

RELEASE = ROOT / "tests" / "python" / "release_0_1"
CHECKPOINT = ROOT / "tests" / "python" / "checkpoint_v1"


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("adamw", ["--ranks", min(2, MOST_RANKS), "--seed", 5]),
        ("muon_lora", ["--lora-rank", 2, "--lora-dropout", 0.2]),
    ],
)
def test_a_stored_config_gives_its_stored_curve(tmp_path, name, flags):
    """That pins the defaults, the schedules, the order of the rows and every seeded number."""
    inputs = ["--model", CHECKPOINT / "checkpoints" / "step-2", "--data", CHECKPOINT / "rows.jsonl"]
    options = ["--config", RELEASE / f"{name}.json", "--strict-config", "--steps", 8, *flags]
    run = Run(tmp_path, shoal("train", *inputs, *options, "--output", tmp_path))
    stored = json.loads((RELEASE / "curves.json").read_text())[name]
    for column in ("tokens", "lr", "loss", "grad_norm"):
        assert run.column(column) == pytest.approx(stored[column], rel=1e-4), column
