"""Serving many LoRA adapters in one batch, beside the bare base."""

import statistics
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench import processes
from bench.generation import WITHOUT_DRAFTS
from bench.report import Row, Table
from bench.sides import Setup, run_peer, shoal_program
from bench.workloads.serve import CLIENTS, NEW_TOKENS, PROMPT_TOKENS, Server, gaps_of, random_prompts, serving

ADAPTERS, LORA_RANK = 8, 16
BASE, MIXED = "Shoal, the base", f"Shoal, {ADAPTERS} adapters"
FORMATS = {"16 bits": "none", "int8": "int8"}


def crowd(side: str, server: Server, setup: Setup, models: Sequence[str]) -> Row:
    """All clients ask at once, and neighbours name different models. No step repeats a prompt."""
    prompts = random_prompts(setup.model_folder, CLIENTS * setup.steps, PROMPT_TOKENS)

    def ask(index: int) -> list[float]:
        return list(server.token_times(prompts[index], NEW_TOKENS, models[index % len(models)]))

    seconds = []
    with ThreadPoolExecutor(CLIENTS) as clients:
        for step in range(setup.steps):
            start = time.perf_counter()
            replies = list(clients.map(ask, range(step * CLIENTS, (step + 1) * CLIENTS)))
            seconds.append(time.perf_counter() - start)
    # From the last first token on, every pass only decodes.
    figures = {"Median first token, s": f"{statistics.median(times[0] - start for times in replies):.1f}"}
    figures |= gaps_of(replies, max(times[0] for times in replies))
    memory = processes.largest_memory(server.pid)
    return Row(side, seconds[1:], memory, is_peer=False, baseline=BASE, figures=figures)


def run(setup: Setup) -> list[Table]:
    tables = []
    with tempfile.TemporaryDirectory(prefix="shoal-bench-") as scratch:
        names = [f"adapter-{index}" for index in range(ADAPTERS)]
        run_peer("write_random_adapters", setup.model_folder, LORA_RANK, *(Path(scratch, n) for n in names))
        modules = ["--lora-modules", *(f"{name}={Path(scratch, name)}" for name in names)]
        for label, quantization in FORMATS.items():
            words = [
                shoal_program("shoal"),
                "serve",
                "--model",
                setup.model_folder,
                "--quantize",
                quantization,
            ]
            rows = []
            for side, flags, models in [(BASE, [], [""]), (MIXED, modules, names)]:
                if setup.begin(f"{side}, {label}"):
                    with serving([*words, *WITHOUT_DRAFTS, *flags], {}) as server:
                        rows.append(crowd(side, server, setup, models))
            title = (
                f"Adapters over {label}: {CLIENTS} clients of {setup.model}, rank {LORA_RANK} on all linear "
                f"layers, {PROMPT_TOKENS} tokens in and {NEW_TOKENS} out"
            )
            tables.append(Table(title, rows, CLIENTS * NEW_TOKENS))
    return tables
