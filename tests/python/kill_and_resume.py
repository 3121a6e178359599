"""Kills a rank or the whole job at random moments, resumes, and compares with a run that was left alone.

Usage: kill_and_resume.py KILLS [SEED]

Every step saves a checkpoint, so that many kills land inside a save.
"""

import contextlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from conftest import ROOT, SHOAL, children

FIXTURE = ROOT / "tests" / "python" / "checkpoint_v1"
STEPS = 30


def command(output, *flags):
    job = ["--model", FIXTURE / "checkpoints" / "step-2", "--data", FIXTURE / "rows.jsonl", "--lr", 0.01]
    layout = ["--ranks", 2, "--zero-stage", 3, "--steps", STEPS, "--save-every", 1, "--keep-last", 2]
    return [str(word) for word in (SHOAL, "train", *job, *layout, "--output", output, *flags)]


def outcome(output):
    lines = [json.loads(line) for line in (output / "metrics.jsonl").read_text().splitlines()]
    files = sorted(str(path.relative_to(output)) for path in output.rglob("*"))
    return (
        (output / "model.safetensors").read_bytes(),
        [(line["step"], line["loss"]) for line in lines],
        files,
    )


def start(output):
    """Starts or resumes the job, and returns once it is about to take a step."""
    flag = "--resume" if any(output.glob("checkpoints/step-*")) else "--overwrite"
    job = subprocess.Popen(command(output, flag), stderr=subprocess.PIPE, text=True)
    said = []
    for line in job.stderr:
        said.append(line)
        assert "passing over" not in line, f"a kill left a damaged checkpoint: {line}"
        if line.startswith("Training to step"):
            return job
    raise AssertionError("the job did not start:\n" + "".join(said))


def kill(job, generator):
    """Kills one rank, the launcher, or all at once."""
    keepers = children(job.pid)
    ranks = [rank for keeper in keepers for rank in children(keeper)]
    for pid in generator.choice([*([rank] for rank in ranks), [job.pid], [job.pid, *keepers, *ranks]]):
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def main(kills, seed=0):
    generator, tally = random.Random(seed), Counter()
    with tempfile.TemporaryDirectory() as scratch:
        with start(Path(scratch, "unbroken")) as job:
            began = time.monotonic()
            job.communicate(timeout=120)
        duration, expected = time.monotonic() - began, outcome(Path(scratch, "unbroken"))

        while tally["kills"] < kills:
            output, finished = Path(scratch, f"run-{tally['runs']}"), False
            while not finished:
                with start(output) as job:
                    if tally["kills"] < kills:
                        time.sleep(generator.uniform(0, duration / 4))
                        kill(job, generator)
                    job.communicate(timeout=120)  # The pipe closes only when every rank is gone.
                finished = job.returncode == 0
                assert finished or tally["kills"] < kills, "the job failed by itself"
                tally["kills"] += not finished
                tally["kills that left a part of a save"] += any(output.rglob(".shoal-*"))
            assert outcome(output) == expected, f"run {tally['runs']} ended differently"
            tally["runs"] += 1
    print(", ".join(f"{name}: {count}" for name, count in tally.items()))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
