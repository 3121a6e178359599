"""Speculative decoding over HTTP: Shoal with and without drafts, beside `llama-server` with its own.

A step is one decoded token, without the time of the prompts. Each side starts once and answers all its cases.
"""

import collections
import contextlib
import json
import re
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from bench import llama_cpp, machine
from bench import speculation_prompts as prompts
from bench.processes import BenchError
from bench.report import Row, Table
from bench.sides import DEFAULT_MODEL, Setup, model_folder, shoal_program
from bench.workloads.serve import Server, serving

MODEL, DRAFT = "HuggingFaceTB/SmolLM2-1.7B-Instruct", DEFAULT_MODEL
OFF, NGRAM, WITH_MODEL = "Shoal, off", "Shoal, ngram", "Shoal, draft model"
PEER_NGRAM, PEER_WITH_MODEL = "llama-server, ngram", "llama-server, draft model"
SIDES = (OFF, NGRAM, WITH_MODEL, PEER_NGRAM, PEER_WITH_MODEL)


@dataclass(frozen=True)
class Case:
    title: str
    batches: Sequence[Sequence[str]]  # The prompts of a batch are sent at once.
    new_tokens: int  # At most.
    sides: Sequence[str]
    settings: dict[str, Any] = field(default_factory=lambda: {"temperature": 0})


def in_turn(texts: Sequence[str]) -> list[list[str]]:
    return [[text] for text in texts]


SAMPLED = {"temperature": 0.7, "top_p": 0.9, "seed": 1}
# This shuffles a dozen tokens, so prompt lookup keeps finding matches that predict nothing.
NOISE = {
    "temperature": 2,
    "seed": 1,
    "frequency_penalty": 2,
    "logit_bias": dict.fromkeys(range(300, 312), 100),
}
CASES = [
    Case("Editing", in_turn(prompts.EDITING), 100, (OFF, NGRAM, PEER_NGRAM)),
    Case("Extraction", in_turn(prompts.EXTRACTION), 80, (OFF, NGRAM, PEER_NGRAM)),
    Case("Chat, greedy", in_turn(prompts.CHAT), 64, (OFF, NGRAM, WITH_MODEL, PEER_WITH_MODEL)),
    Case("Chat, sampled", in_turn(prompts.CHAT[:1]), 64, (OFF, WITH_MODEL), SAMPLED),
    Case("Drafts that fail", in_turn(prompts.CHAT[:1]), 64, (OFF, NGRAM), NOISE),
    Case("A full batch of 16", [prompts.CROWD], 32, (OFF, NGRAM, WITH_MODEL)),
]


@dataclass
class Reply:
    text: str = ""
    times: list[float] = field(default_factory=list)  # Of each token that has text.
    timings: dict[str, int] = field(default_factory=dict)  # llama-server's own.


def start(side: str, folder: Path) -> contextlib.AbstractContextManager[Server]:
    if side.startswith("Shoal"):
        method = model_folder(DRAFT) if side == WITH_MODEL else "off" if side == OFF else "ngram"
        return serving([shoal_program("shoal"), "serve", "--model", folder, "--speculate", method], {})
    words: list[object] = [llama_cpp.program("llama-server"), "-m", llama_cpp.converted(folder)]
    words += ["--load-mode", "none", "-t", len(machine.cores()), "-np", 1, "-c", 1024, "--cache-ram", 0]
    if side == PEER_NGRAM:
        # By default it waits for a match of 12 tokens and then drafts 48, which is too many for a few cores.
        words += ["--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 3]
        words += ["--spec-ngram-simple-size-m", 8, "--spec-draft-n-max", 8]
    else:
        words += ["--spec-type", "draft-simple", "-md", llama_cpp.converted(model_folder(DRAFT), "Q8_0")]
    return serving(words, llama_cpp.settings())


def ask(server: Server, case: Case, prompt: str) -> Reply:
    body = {"messages": [{"role": "user", "content": prompt}], "max_tokens": case.new_tokens, "stream": True}
    reply = Reply()
    with server.connect() as connection:
        headers = {"Content-Type": "application/json"}
        connection.request("POST", "/v1/chat/completions", json.dumps(body | case.settings), headers)
        for line in connection.getresponse():
            if not line.startswith((b"data: {", b"{")):
                continue
            event = json.loads(line.removeprefix(b"data: "))
            if "error" in event:
                raise BenchError(f"{case.title}: a server answered {event}")
            reply.timings = event.get("timings", reply.timings)
            if text := "".join(choice["delta"].get("content") or "" for choice in event["choices"]):
                reply.text += text
                reply.times.append(time.perf_counter())
    return reply


def draft_counts(side: str, server: Server, replies: Sequence[Reply]) -> tuple[int, int]:
    """The drafted and accepted tokens: in these replies for the peer, and since its start for Shoal."""
    if not side.startswith("Shoal"):
        return (
            sum(reply.timings.get("draft_n", 0) for reply in replies),
            sum(reply.timings.get("draft_n_accepted", 0) for reply in replies),
        )
    with server.connect() as connection:
        connection.request("GET", "/metrics")
        counts = dict(re.findall(r"^shoal_(\w+) (\d+)$", connection.getresponse().read().decode(), re.M))
    return int(counts["drafted_tokens_total"]), int(counts["accepted_tokens_total"])


def measure(side: str, server: Server, case: Case) -> tuple[Row, tuple[str, ...]]:
    """Also returns the replies' texts."""
    before = draft_counts(side, server, [])
    replies: list[Reply] = []
    seconds, tokens = 0.0, 0
    for batch in case.batches:
        with ThreadPoolExecutor(len(batch)) as clients:
            answers = list(clients.map(lambda prompt: ask(server, case, prompt), batch))
        # From here on, every prompt of the batch has been read.
        begin = max(reply.times[0] for reply in answers)
        seconds += max(reply.times[-1] for reply in answers) - begin
        tokens += sum(moment > begin for reply in answers for moment in reply.times)
        replies += answers
    after = draft_counts(side, server, replies)
    figures = {"Drafted": str(after[0] - before[0]), "Accepted": str(after[1] - before[1])}
    row = Row(side, [seconds / tokens], 0, is_peer=False, baseline=OFF, figures=figures)
    return row, tuple(reply.text for reply in replies)


def run(setup: Setup) -> list[Table]:
    folder = model_folder(setup.named_model or MODEL)
    rows: dict[str, list[Row]] = collections.defaultdict(list)
    own_texts: dict[str, set[tuple[str, ...]]] = collections.defaultdict(set)
    for side in filter(setup.begin, SIDES):
        with start(side, folder) as server:
            for case in (case for case in CASES if side in case.sides):
                row, texts = measure(side, server, case)
                rows[case.title].append(row)
                if side.startswith("Shoal"):
                    own_texts[case.title].add(texts)
    return [
        Table(
            title, rows[title], 1, [f"{title}: drafts changed a reply"] if len(own_texts[title]) > 1 else []
        )
        for title in (case.title for case in CASES)
    ]
