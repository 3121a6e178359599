"""Shoal's side of the benchmarks, on random weights of their models' shapes, which need no download."""

import json
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bench import processes, report
from bench.processes import BenchError, Command
from bench.report import Table
from bench.sides import RANKS, ROOT, Setup, shoal_program
from bench.workloads import generate, optimizer, train

TIMED_STEPS = 5


def shape(hidden: int, inner: int, layers: int, heads: int, key_heads: int, **rest: Any) -> dict[str, Any]:
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": 49152,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "torch_dtype": "bfloat16",
    } | rest


MIXTURE = {"model_type": "granitemoe", "num_local_experts": 32, "num_experts_per_tok": 8}
# All of them generate, and the first is also trained.
SHAPES = {
    "random-SmolLM2-135M": shape(576, 1536, 30, 9, 3),
    "random-SmolLM2-1.7B": shape(2048, 8192, 24, 32, 32),
    "random-Granite-1B-A400M": shape(1024, 512, 24, 16, 8, vocab_size=49155, **MIXTURE),
}
SMALL_SHAPES = {
    "tiny-dense": shape(64, 96, 2, 4, 2, vocab_size=1000),
    "tiny-experts": shape(64, 32, 2, 4, 2, vocab_size=1000, **MIXTURE),
}


def write_model(folder: Path, config: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory(prefix="shoal-check-") as scratch:
        Path(scratch, "config.json").write_text(json.dumps(config))
        (rows := Path(scratch, "rows.jsonl")).write_text('{"input_ids": [0, 1]}\n')
        words = [shoal_program("shoal"), "train", "--model", scratch, "--data", rows, "--output", folder]
        # Frozen layers need no optimizer state.
        flags = ["--random-init", "--steps", 0, "--dtype", "bf16", "--freeze", "*.layers.*"]
        processes.run(Command([*words, *flags], {"SHOAL_ACCELERATOR": "cpu"}))


def run(gpus: int | None, small: bool) -> list[str]:
    """Prints the tables, and returns the names of the benchmarks that failed."""
    failed = []
    with tempfile.TemporaryDirectory(prefix="shoal-check-") as scratch:
        os.chdir(scratch)  # The tables then show the models' names rather than their paths.
        for index, (name, config) in enumerate((SMALL_SHAPES if small else SHAPES).items()):
            write_model(Path(name), config)
            setup = Setup(name, TIMED_STEPS, only="Shoal", ranks=min(RANKS, gpus or RANKS))
            workloads: dict[str, Callable[[Setup], list[Table]]] = {"generating with": generate.run}
            if index == 0:
                workloads = {"training": train.run, "the optimizers on": optimizer.run} | workloads
            for verb, workload in workloads.items():
                try:
                    tables = workload(setup)
                    print("", *(report.markdown(table) for table in tables), sep="\n", flush=True)
                    if faults := [fault for table in tables for fault in table.faults]:
                        raise BenchError("\n".join(faults))
                except BenchError as error:
                    failed.append(f"{verb} {name}")
                    print(f"FAILED {failed[-1]}: {error}", flush=True)
        os.chdir(ROOT)
    return failed
