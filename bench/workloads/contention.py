"""Whole commands alone, and beside one busy program for each core, where a fair share is half the speed."""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from bench import processes
from bench.generation import WITHOUT_DRAFTS
from bench.processes import Command
from bench.report import Row, Table
from bench.sides import ROOT, Setup, shoal_program

QUIET = "Shoal, alone"
SIDES = {QUIET: 0, "Shoal, beside busy programs": len(os.sched_getaffinity(0))}


def measure(setup: Setup, side: str, words: Sequence[object], output: Path) -> Row:
    seconds = []
    with contextlib.ExitStack() as stack:
        for _ in range(SIDES[side]):
            stack.enter_context(processes.started(Command(["sh", "-c", "while :; do :; done"])))
        for _ in range(setup.steps):
            shutil.rmtree(output, ignore_errors=True)
            start = time.perf_counter()
            processes.run(Command([shoal_program("shoal"), *words, "--model", setup.model_folder]))
            seconds.append(time.perf_counter() - start)
    return Row(side, seconds[1:], 0, is_peer=False, baseline=QUIET)


def run(setup: Setup) -> list[Table]:
    with tempfile.TemporaryDirectory(prefix="shoal-bench-") as scratch:
        data, output = ROOT / "examples" / "harbour.jsonl", Path(scratch, "output")
        jobs: dict[str, Sequence[object]] = {
            "Generating 100 tokens": [
                "generate",
                "--prompt",
                "Hello",
                "--ignore-eos",
                "--max-new-tokens",
                100,
                *WITHOUT_DRAFTS,
            ],
            "Training for 3 steps": ["train", "--data", data, "--output", output, "--steps", 3],
        }
        sides = [side for side in SIDES if setup.begin(side)]
        return [
            Table(f"{title} with {setup.model}", [measure(setup, side, words, output) for side in sides])
            for title, words in jobs.items()
        ]
