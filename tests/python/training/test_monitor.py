"""The monitors' files, read back by TensorBoard itself and by the csv module."""

import csv
import json
import math
import struct
import subprocess
import time

from conftest import driver
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

LOSS = "Train/Samples/train_loss"
RATE = "Train/Samples/lr"


def record(folder, config, points):
    path = folder / "ds.json"
    path.write_text(json.dumps(config))
    arguments = [str(part) for point in points for part in point]
    command = [driver("monitor_driver"), path, folder / "out", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)


def as_fp32(value):
    return struct.unpack("f", struct.pack("f", value))[0]


def test_tensorboard_reads_every_point_of_a_run_and_its_resumption(tmp_path):
    config = {"tensorboard": {"enabled": True}}
    long_tag = "é" * 100  # Its length takes two bytes.
    first = [(LOSS, 2.7, 0), (RATE, 1e-5, 0), (LOSS, -0.1, 128), (long_tag, math.inf, 128)]
    second = [(LOSS, 1 / 3, 2**40), (RATE, 0.0, 2**40)]
    start = time.time()
    assert record(tmp_path, config, first).returncode == 0
    assert record(tmp_path, config, second).returncode == 0

    run = EventAccumulator(str(tmp_path / "out" / "DeepSpeedJobName")).Reload()
    assert run.file_version == 2
    assert set(run.Tags()["scalars"]) == {LOSS, RATE, long_tag}
    for tag in run.Tags()["scalars"]:
        expected = [(samples, as_fp32(value)) for name, value, samples in first + second if name == tag]
        assert [(event.step, event.value) for event in run.Scalars(tag)] == expected
        assert all(start <= event.wall_time <= time.time() for event in run.Scalars(tag))


def test_csv_files_have_one_header_and_exact_values(tmp_path):
    config = {"csv_monitor": {"enabled": True, "output_path": str(tmp_path / "logs"), "job_name": "job"}}
    assert record(tmp_path, config, [(LOSS, 1 / 3, 8), (RATE, 1e-5, 8), (LOSS, 2, 16)]).returncode == 0
    assert record(tmp_path, config, [(LOSS, 0.1, 24)]).returncode == 0

    tables = {
        path.name: list(csv.reader(path.read_text().splitlines()))
        for path in (tmp_path / "logs/job").iterdir()
    }
    assert tables == {
        "Train_Samples_train_loss.csv": [
            ["step", "train_loss"],
            ["8", repr(1 / 3)],
            ["16", "2"],
            ["24", "0.1"],
        ],
        "Train_Samples_lr.csv": [["step", "lr"], ["8", "1e-05"]],
    }
    assert not (tmp_path / "out").exists()


def test_disabled_monitors_write_nothing(tmp_path):
    assert record(tmp_path, {"tensorboard": {"enabled": False}}, [(LOSS, 1, 1)]).returncode == 0
    assert not (tmp_path / "out").exists()


def test_a_folder_that_cannot_be_made_names_the_key(tmp_path):
    result = record(
        tmp_path, {"tensorboard": {"enabled": True, "output_path": str(tmp_path / "ds.json")}}, []
    )
    assert result.returncode == 1
    assert "tensorboard.output_path" in result.stderr
