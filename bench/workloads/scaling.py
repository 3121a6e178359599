"""Whether time and memory grow faster than the work, when one size at a time is made ten times as large."""

import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from bench import processes
from bench.generation import generate
from bench.limits import Shape
from bench.report import Row, Table
from bench.sides import DEFAULT_MODEL, Setup, model_folder, shoal_program
from bench.workloads import serve

# Small enough to train at ten times each size in seconds.
SMALL = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4, "num_key_value_heads": 2}
VOCABULARY = 4096


@dataclass(frozen=True)
class Cost:
    work: float  # In any unit.
    seconds: float
    memory_bytes: int


def shape_of(folder: Path) -> Shape:
    shape = Shape.of(folder)
    assert shape
    return shape


def train(tokens: int = 512, batch: int = 1, layers: int = 6, file_rows: int | None = None) -> Cost:
    """A step at stage 3 on two ranks. Given `file_rows`, the whole run instead, which reads that many."""
    with tempfile.TemporaryDirectory(prefix="shoal-bench-") as scratch:
        folder, data, output = (Path(scratch, name) for name in ("model", "rows.jsonl", "output"))
        folder.mkdir()
        config = json.loads((model_folder(DEFAULT_MODEL) / "config.json").read_text())
        sizes = SMALL | {"vocab_size": VOCABULARY, "num_hidden_layers": layers}
        (folder / "config.json").write_text(json.dumps(config | sizes))
        row = json.dumps({"input_ids": random.Random(0).choices(range(VOCABULARY), k=tokens)}) + "\n"
        data.write_text(row * (file_rows or 2 * batch))
        paths = ["--model", folder, "--random-init", "--data", data, "--output", output]
        layout = ["--ranks", 2, "--zero-stage", 3, "--micro-batch", batch, "--seq-len", tokens]
        start = time.perf_counter()
        finished = processes.run(
            processes.Command([shoal_program("shoal"), "train", *paths, *layout, "--steps", 4])
        )
        if file_rows:
            return Cost(file_rows, time.perf_counter() - start, finished.peak_memory_bytes)
        steps = [json.loads(line)["seconds"] for line in (output / "metrics.jsonl").read_text().splitlines()]
        work = batch * shape_of(folder).training_operations(tokens)
        return Cost(work, statistics.median(steps[1:]), finished.peak_memory_bytes)


def read_prompt(tokens: int) -> Cost:
    folder = model_folder(DEFAULT_MODEL)
    shape = shape_of(folder)
    generated = generate(folder, serve.random_prompts(folder, 1, tokens), 1)
    work = 2 * tokens * shape.block_weights(1) + shape.attention_operations(tokens)
    return Cost(work, generated.stats["prompt_seconds"], generated.peak_memory_bytes)


def answer(clients: int) -> Cost:
    folder = model_folder(DEFAULT_MODEL)
    prompts = serve.random_prompts(folder, clients, 32)
    with serve.shoal(folder) as server, ThreadPoolExecutor(clients) as threads:
        start = time.perf_counter()
        list(threads.map(lambda prompt: list(server.token_times(prompt, 32)), prompts))
        return Cost(clients, time.perf_counter() - start, processes.largest_memory(server.pid))


# With the usual size.
CASES: dict[str, tuple[Callable[[int], Cost], int]] = {
    "Training: tokens in a row": (lambda size: train(tokens=size), 512),
    "Training: rows in a micro-batch": (lambda size: train(batch=size), 1),
    "Training: layers": (lambda size: train(layers=size), 6),
    "Training: rows in the data file": (lambda size: train(tokens=64, file_rows=size), 100_000),
    "Generation: tokens in a prompt": (read_prompt, 512),
    "Serving: clients": (answer, 16),
}


def run(setup: Setup) -> list[Table]:
    rows = []
    for name, (measure, size) in CASES.items():
        if setup.round > 0 or setup.named_model or not setup.begin(f"Shoal, {name}"):
            continue
        usual, large = measure(size), measure(10 * size)
        figures = {
            "Size": f"{size:,} to {10 * size:,}",
            "Work": f"{large.work / usual.work:.1f}x",
            "Time": f"{large.seconds / usual.seconds:.1f}x",
            "Seconds": f"{usual.seconds:.3g} to {large.seconds:.3g}",
            "Largest rank, MiB": f"{usual.memory_bytes / 2**20:,.0f} to {large.memory_bytes / 2**20:,.0f}",
        }
        rows.append(Row(name, [], 0, is_peer=False, figures=figures))
    return [Table("At ten times the size", rows)]
