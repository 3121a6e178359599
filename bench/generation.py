"""Runs `shoal generate` greedily, for the benchmark and for the comparison with transformers."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bench import processes
from bench.sides import shoal_program

Prompt = str | Sequence[int]  # Text, or token ids, which need no tokenizer.


@dataclass(frozen=True)
class Reply:
    token_ids: Sequence[int]
    logprobs: Sequence[float]
    text: str = ""


@dataclass(frozen=True)
class Generated:
    replies: Sequence[Reply]  # In the prompts' order.
    stats: dict[str, float]  # What --stats wrote.
    peak_memory_bytes: int


# Replies to random prompts repeat themselves, so drafts would flatter any rate that is measured on them.
WITHOUT_DRAFTS = ("--speculate", "off")


def generate(model: Path, prompts: Sequence[Prompt], new_tokens: int, *flags: object) -> Generated:
    """Exactly `new_tokens` tokens for each prompt, each the likeliest, whatever the model's defaults are."""
    rows = ({"prompt": prompt} if isinstance(prompt, str) else {"input_ids": [*prompt]} for prompt in prompts)
    greedy = ["--greedy", "--repetition-penalty", 1, "--ignore-eos", "--max-new-tokens", new_tokens]
    with tempfile.TemporaryDirectory(prefix="shoal-bench-") as scratch:
        requests, stats = Path(scratch, "prompts.jsonl"), Path(scratch, "stats.json")
        requests.write_text("".join(json.dumps(row) + "\n" for row in rows))
        paths = ["--model", model, "--prompts", requests, "--stats", stats]
        words = [shoal_program("shoal"), "generate", "--json", *paths, *greedy, *flags]
        finished = processes.run(processes.Command(words))
        # Not splitlines(), which would also cut at a line separator inside a JSON string.
        lines = [json.loads(line) for line in finished.stdout.split("\n") if line]
        replies = [Reply(line["token_ids"], line["logprobs"], line["generated_text"]) for line in lines]
        return Generated(replies, json.loads(stats.read_text()), finished.peak_memory_bytes)
