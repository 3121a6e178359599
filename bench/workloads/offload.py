"""A step under each kind of offload, with and without core binding, and how well swapping uses the disk."""

import json
import math
import mmap
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from bench import processes
from bench.processes import BenchError, Command
from bench.report import Row, Table
from bench.sides import Setup, run_peer, shoal_program
from bench.workloads.train import run_shoal, write_rows

INTERVAL = 4  # Steps between ZenFlow's updates on the host.
PLAIN_BLOCK_BYTES = 8 * 2**20

ON_HOST = {"offload_optimizer": {"device": "cpu", "pin_memory": True}}
ZENFLOW = {"topk_ratio": 0.1, "update_interval": INTERVAL, "select_strategy": "step", "select_interval": 1000}


@dataclass(frozen=True)
class Mode:
    name: str
    sections: dict[str, Any] = field(default_factory=dict)  # Of zero_optimization.
    deepspeed_runs_it: bool = True  # Without a GPU and libaio.

    @property
    def is_zenflow(self) -> bool:
        return "zenflow" in self.sections


ON_DISK = Mode("offload to nvme", {"offload_optimizer": {"device": "nvme"}}, False)
MODES = [
    Mode("no offload"),
    Mode("offload to cpu", ON_HOST),
    ON_DISK,
    Mode("SuperOffload", {"offload_optimizer": {"device": "cpu", "super_offload": True}}, False),
    Mode("ZenFlow", ON_HOST | {"zenflow": ZENFLOW}),
    Mode("ZenFlow with overlap", ON_HOST | {"zenflow": ZENFLOW | {"overlap_step": True}}),
]


@dataclass(frozen=True)
class Work:
    rows: int = 1  # For each rank.
    row_tokens: int = 64
    bf16: bool = False


def write_job(scratch: Path, setup: Setup, work: Work, mode: Mode) -> tuple[Path, Path]:
    data, config = scratch / "rows.jsonl", scratch / "ds_config.json"
    write_rows(data, setup, work.row_tokens, work.rows)
    zero: dict[str, Any] = {"stage": 2} | mode.sections
    if mode is ON_DISK:
        zero["offload_optimizer"] = zero["offload_optimizer"] | {"nvme_path": str(scratch)}
    sections = {
        "train_micro_batch_size_per_gpu": work.rows,
        # The norm is taken but never clips. After a clipped step, SuperOffload does not speculate.
        "gradient_clipping": 1e6,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5, "weight_decay": 0.01}},
        "zero_optimization": zero,
        "bf16": {"enabled": work.bf16},
        "wall_clock_breakdown": True,
    }
    config.write_text(json.dumps(sections))
    return data, config


def planned_memory(setup: Setup, work: Work, config: Path, steps: dict[str, list[float]]) -> dict[str, str]:
    words = [shoal_program("shoal"), "plan", "--model", setup.model_folder, "--config", config, "--json"]
    finished = processes.run(Command([*words, "--ranks", setup.ranks, "--seq-len", work.row_tokens]))
    plan = json.loads(finished.stdout)
    sizes = {"Its plan, MiB": plan["host_bytes"]}
    if "peak_device_bytes" in steps:
        sizes |= {"GPU, MiB": steps["peak_device_bytes"][-1], "The GPU's plan, MiB": plan["device_bytes"]}
    return {title: f"{size / 2**20:,.0f}" for title, size in sizes.items()}


def measure(setup: Setup, work: Work, mode: Mode, side: str, bound: bool) -> Row:
    is_peer = side.startswith("DeepSpeed")
    if mode.is_zenflow:
        setup = replace(setup, timed_steps=2 * INTERVAL - 1)
    with tempfile.TemporaryDirectory(prefix="shoal-bench-") as scratch:
        data, config = write_job(Path(scratch), setup, work, mode)
        if is_peer:
            steps, memory = run_peer("offload", setup.model_folder, data, config, ranks=setup.ranks)
            plan = {"Its plan, MiB": ""}
        else:
            steps, memory = run_shoal(setup, data, config, {"SHOAL_BIND": "on" if bound else "off"})
            plan = planned_memory(setup, work, config, steps)

    def timed(name: str) -> list[float]:
        """ZenFlow's steps differ, so it warms up for one interval and gives the mean of the next."""
        return [statistics.mean(steps[name][INTERVAL:])] if mode.is_zenflow else steps[name][1:]

    # ZenFlow's later losses are its own.
    losses = steps["loss"][:1] if mode.is_zenflow else steps["loss"]
    stalled = timed("optimizer_seconds")
    return Row(side, timed("seconds"), memory, is_peer, losses, figures=plan, stalled_seconds=stalled)


def disagreements(rows: list[Row]) -> list[str]:
    return [
        f"{rows[0].side} has the losses {rows[0].losses}, but {row.side} has {row.losses}"
        for row in rows[1:]
        if not all(math.isclose(a, b, rel_tol=1e-3) for a, b in zip(rows[0].losses, row.losses, strict=False))
    ]


def compare_modes(setup: Setup, work: Work, modes: Sequence[Mode] = MODES) -> Table:
    rows = []
    for mode in modes:
        sides = {f"Shoal, {mode.name}": True}
        if setup.ranks > 1:  # A lone rank has all the cores either way.
            sides[f"Shoal, {mode.name}, cores not bound"] = False
        if mode.deepspeed_runs_it:
            sides[f"DeepSpeed, {mode.name}"] = True
        rows += [
            measure(setup, work, mode, side, bound) for side, bound in sides.items() if setup.begin(side)
        ]
    title = f"Offload on {setup.model}: stage 2, {setup.ranks} x {work.rows} x {work.row_tokens} tokens"
    return Table(title, rows, setup.ranks * work.rows * work.row_tokens, disagreements(rows))


def time_plain_transfers(path: Path, read_bytes: int, written_bytes: int, turns: int) -> list[float]:
    """One thread writes a file and reads it back, in order, past the page cache."""
    try:
        file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_DIRECT)
    except OSError as error:
        raise BenchError(f"{path.parent} takes no direct I/O ({error}); point TMPDIR at a disk") from error
    try:
        block = mmap.mmap(-1, PLAIN_BLOCK_BYTES)
        block.write(os.urandom(PLAIN_BLOCK_BYTES))
        writes = range(0, written_bytes, PLAIN_BLOCK_BYTES)
        seconds = []
        for _ in range(1 + turns):  # The first turn allocates the blocks, as a run's first step does.
            start = time.perf_counter()
            moved = sum(os.pwritev(file, [block], offset) for offset in writes)
            for index in range(math.ceil(read_bytes / PLAIN_BLOCK_BYTES)):
                moved += os.preadv(file, [block], writes[index % len(writes)])
            seconds.append((time.perf_counter() - start) * (read_bytes + written_bytes) / moved)
        return seconds[1:]
    finally:
        os.close(file)


def compare_disk(setup: Setup, work: Work) -> Table:
    """On one rank, which then has the disk to itself."""
    title = f"A step's swap traffic for {setup.model}, on one rank"
    ours, plain = "Shoal, while a request is under way", "Plain direct write and read"
    if not setup.begin(f"{ours} to the disk"):
        return Table(title, [])
    setup = replace(setup, ranks=1)
    with tempfile.TemporaryDirectory(prefix="shoal-bench-") as scratch:
        steps, _ = run_shoal(setup, *write_job(Path(scratch), setup, work, ON_DISK))
        read, written = (int(steps[f"disk_{verb}_bytes"][-1]) for verb in ("read", "written"))
        plain_seconds = time_plain_transfers(Path(scratch, "plain"), read, written, setup.timed_steps)
    rows = [
        Row(ours, steps["disk_seconds"][1:], 0, is_peer=False, baseline=plain),
        Row(plain, plain_seconds, 0, is_peer=False, baseline=plain),
    ]
    return Table(title, rows, bytes_per_step=read + written)


def run(setup: Setup) -> list[Table]:
    return [compare_modes(setup, Work()), compare_disk(setup, Work())]
