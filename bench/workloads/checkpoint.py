"""Saving and loading fp32 weights and AdamW's state at stage 3, beside DeepSpeed and a plain copy."""

import json
import math
import os
import random
import re
import shutil
import tempfile
import time
from pathlib import Path

from bench import processes
from bench.processes import BenchError
from bench.report import Row, Table
from bench.sides import BUILD, RANKS, Setup, run_peer, shoal_program
from bench.workloads.train import Side, write_config

BYTES_PER_PARAMETER = 12  # The master and two moments.
BUFFER_BYTES = 8 * 2**20

Rows = tuple[list[Row], list[Row]]  # Of saving, and of loading.


def state_bytes(setup: Setup) -> int:
    parameters = 0
    for path in setup.model_folder.glob("model*.safetensors"):
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        parameters += sum(
            math.prod(entry["shape"]) for name, entry in header.items() if name != "__metadata__"
        )
    return BYTES_PER_PARAMETER * parameters


def stage_3_config(scratch: Path) -> Path:
    write_config(path := scratch / "ds_config.json", Side("", "", stage=3))
    return path


def logged_seconds(log: str, verb: str) -> float:
    found = re.search(rf'^{verb} ".*" in ([\d.]+) s$', log, re.MULTILINE)
    if not found:
        raise BenchError(f"shoal train logged no line that starts with '{verb}' and has a time:\n{log}")
    return max(float(found[1]), 0.005)  # The log rounds to hundredths, and rates divide by this.


def measure_shoal(setup: Setup, scratch: Path) -> Rows:
    """A run for each step, since a run loads only once."""
    data, output = scratch / "rows.jsonl", scratch / "output"
    data.write_text('{"input_ids": [0, 1]}\n' * RANKS)
    words = [
        shoal_program("shoal"),
        "train",
        "--model",
        setup.model_folder,
        "--data",
        data,
        "--output",
        output,
    ]
    words += ["--config", stage_3_config(scratch), "--ranks", str(RANKS), "--save-every", "1"]
    processes.run(processes.Command([*words, "--steps", 1]))
    saves, loads, memory = [], [], 0
    for step in range(2, setup.steps + 1):
        finished = processes.run(processes.Command([*words, "--steps", step, "--resume"]))
        saves.append(logged_seconds(finished.stderr, "Saved"))
        loads.append(logged_seconds(finished.stderr, "Resumed from"))
        memory = max(memory, finished.peak_memory_bytes)
        shutil.rmtree(output / "checkpoints" / f"step-{step - 1}")  # Untimed, as on the other sides.
    return (
        [Row("Shoal, synced", saves, memory, is_peer=False)],
        [Row("Shoal, with checksums", loads, memory, is_peer=False)],
    )


def measure_deepspeed(setup: Setup, scratch: Path) -> Rows:
    arguments = (setup.model_folder, stage_3_config(scratch), scratch / "output", setup.steps)
    seconds, memory = run_peer("checkpoint", *arguments, ranks=RANKS)
    saves, syncs, loads = (seconds[name][1:] for name in ("save", "sync", "load"))
    synced = [save + sync for save, sync in zip(saves, syncs, strict=True)]
    # A save that a power cut can undo is not the same work, so the ratios are to the synced one.
    return (
        [
            Row("DeepSpeed, then fsync", synced, memory, is_peer=True),
            Row("DeepSpeed, not synced", saves, memory, is_peer=False),
        ],
        [Row("DeepSpeed", loads, memory, is_peer=True)],
    )


def copy_seconds(source: Path, destination: Path) -> float:
    start = time.perf_counter()
    with source.open("rb") as original, destination.open("wb") as copy:
        shutil.copyfileobj(original, copy, BUFFER_BYTES)
        copy.flush()
        os.fsync(copy.fileno())
    return time.perf_counter() - start


def read_seconds(path: Path) -> float:
    buffer = bytearray(BUFFER_BYTES)
    start = time.perf_counter()
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass
    return time.perf_counter() - start


def measure_plain(setup: Setup, scratch: Path) -> Rows:
    source, destination = scratch / "source", scratch / "copy"
    noise, size = random.Random(0).randbytes(BUFFER_BYTES), state_bytes(setup)
    with source.open("wb") as file:
        for offset in range(0, size, BUFFER_BYTES):
            file.write(noise[: size - offset])
        os.fsync(file.fileno())
    copies, reads = [], []
    for _ in range(setup.steps):
        copies.append(copy_seconds(source, destination))
        reads.append(read_seconds(destination))
        destination.unlink()
    return (
        [Row("Plain copy in one process, synced", copies[1:], BUFFER_BYTES, is_peer=False)],
        [Row("Plain read in one process", reads[1:], BUFFER_BYTES, is_peer=False)],
    )


SIDES = {"Shoal": measure_shoal, "DeepSpeed": measure_deepspeed, "Plain copy": measure_plain}


def run(setup: Setup) -> list[Table]:
    saving: list[Row] = []
    loading: list[Row] = []
    for side, measure in SIDES.items():
        if setup.begin(side):
            # Not among the temporary files, which may live in memory, where a sync is free.
            with tempfile.TemporaryDirectory(prefix="shoal-bench-", dir=BUILD) as scratch:
                saves, loads = measure(setup, Path(scratch))
            saving += saves
            loading += loads
    size = state_bytes(setup)
    what = f"{size / 2**20:,.0f} MiB of fp32 weights and AdamW state of {setup.model}: stage 3, {RANKS} ranks"
    return [
        Table(f"Saving {what}", saving, bytes_per_step=size),
        Table(f"Loading, from the page cache, {what}", loading, bytes_per_step=size),
    ]
