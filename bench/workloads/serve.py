"""Serving over HTTP in int8: `shoal serve` beside llama.cpp's `llama-server`."""

import contextlib
import http.client
import itertools
import json
import random
import socket
import statistics
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from bench import limits, llama_cpp, machine, processes
from bench.generation import WITHOUT_DRAFTS
from bench.processes import BenchError, Command
from bench.report import Row, Table
from bench.sides import Setup, model_folder, shoal_program

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
CLIENTS, PROMPT_TOKENS, NEW_TOKENS = 16, 256, 64
LISTENERS, LONG_PROMPTS, LONG_PROMPT_TOKENS = 4, 3, 1024
PATIENCE = 900

# Each round tries the next, and the ratio is to the fastest.
LLAMA_SETTINGS = ["-fa on -no-kvu", "-fa on -kvu", "-fa off -kvu"]


@dataclass(frozen=True)
class Server:
    port: int
    pid: int

    def connect(self) -> contextlib.closing[http.client.HTTPConnection]:
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE))

    def is_healthy(self) -> bool:
        with contextlib.suppress(ConnectionError), self.connect() as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == http.HTTPStatus.OK
        return False

    def token_times(self, prompt: Sequence[int], new_tokens: int, model: str = "") -> Iterator[float]:
        """When each event of a greedy reply arrives."""
        length = {"max_tokens": new_tokens, "ignore_eos": True}
        stream = {"stream": True, "stream_options": {"include_usage": True}}
        with self.connect() as connection:
            body = json.dumps({"model": model, "prompt": prompt, "temperature": 0, **length, **stream})
            connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
            event = {}
            for line in connection.getresponse():
                if not line.startswith((b"data: {", b"{")):
                    continue
                event = json.loads(line.removeprefix(b"data: "))
                if not event.get("usage") and "error" not in event:
                    yield time.perf_counter()
        usage = event.get("usage") or {}
        if (usage.get("prompt_tokens"), usage.get("completion_tokens")) != (len(prompt), new_tokens):
            raise BenchError(f"a server did other work than it was asked for; it ended with {event}")


@contextlib.contextmanager
def serving(words: Sequence[object], env: dict[str, str]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with processes.started(Command([*words, "--host", "127.0.0.1", "--port", port], env)) as process:
        server = Server(port, process.handle.pid)
        while not server.is_healthy():
            if not process.is_running():
                raise BenchError(f"{words[0]} ended before it served")
            time.sleep(0.1)
        list(server.token_times([1] * 15, 2))  # Warms up, and is too short to leave a prefix.
        yield server


def shoal(folder: Path, *flags: object) -> contextlib.AbstractContextManager[Server]:
    return serving(
        [shoal_program("shoal"), "serve", "--model", folder, "--quantize", "int8", *WITHOUT_DRAFTS, *flags],
        {},
    )


def llama_server(folder: Path, settings: str) -> contextlib.AbstractContextManager[Server]:
    slots = ["-np", CLIENTS, "-c", CLIENTS * 2 * PROMPT_TOKENS, "--cache-ram", 0]
    model = ["-m", llama_cpp.converted(folder, "Q8_0"), "--load-mode", "none", "-t", len(machine.cores())]
    return serving(
        [llama_cpp.program("llama-server"), *model, *slots, *settings.split()], llama_cpp.settings()
    )


def random_prompts(folder: Path, count: int, length: int) -> list[list[int]]:
    vocabulary = range(json.loads((folder / "config.json").read_text())["vocab_size"])
    rng = random.Random(length)
    return [rng.choices(vocabulary, k=length) for _ in range(count)]


def gaps_of(replies: Sequence[Sequence[float]], after: float) -> dict[str, str]:
    """Of the times between two tokens of one reply."""
    gaps = [end - start for times in replies for start, end in itertools.pairwise(times) if end > after]
    cuts = statistics.quantiles(gaps, n=20, method="inclusive")
    return {
        "Median gap, s": f"{cuts[9]:.3f}",
        "P95 gap, s": f"{cuts[18]:.3f}",
        "Longest gap, s": f"{max(gaps):.3f}",
    }


def least_seconds(folder: Path) -> float | None:
    """For the crowd, if its prompts take one pass and it then decodes in step."""
    shape = limits.Shape.of(folder)
    if shape is None:
        return None
    passes = [(PROMPT_TOKENS, 0), *((1, PROMPT_TOKENS + done) for done in range(NEW_TOKENS - 1))]
    return sum(shape.pass_seconds(limits.measured(), "int8", CLIENTS, *one) for one in passes)


def crowd(side: str, server: Server, folder: Path) -> Row:
    """All clients ask at once."""
    prompts = random_prompts(folder, CLIENTS, PROMPT_TOKENS)
    start = time.perf_counter()
    with ThreadPoolExecutor(CLIENTS) as clients:
        replies = list(clients.map(lambda prompt: list(server.token_times(prompt, NEW_TOKENS)), prompts))
    seconds = time.perf_counter() - start
    first = statistics.median(times[0] - start for times in replies)
    figures = {"Median first token, s": f"{first:.1f}", **gaps_of(replies, start)}
    memory = processes.largest_memory(server.pid)
    is_peer = not side.startswith("Shoal")
    return Row(side, [seconds], memory, is_peer, figures=figures, least_seconds=least_seconds(folder))


def interruptions(side: str, server: Server, folder: Path) -> Row:
    """Some clients listen to long replies, while another sends long prompts one after the other."""
    all_listen, is_over = threading.Barrier(LISTENERS + 1, timeout=PATIENCE), threading.Event()

    def listen(prompt: Sequence[int]) -> list[float]:
        try:
            stream = server.token_times(prompt, LONG_PROMPT_TOKENS)
            first = next(stream)
        finally:
            all_listen.wait()
        return [first, *itertools.takewhile(lambda _: not is_over.is_set(), stream)]

    with ThreadPoolExecutor(LISTENERS) as clients:
        listening = clients.map(listen, random_prompts(folder, LISTENERS, 16))
        try:
            all_listen.wait()
            start = time.perf_counter()
            for prompt in random_prompts(folder, LONG_PROMPTS, LONG_PROMPT_TOKENS):
                list(
                    server.token_times(prompt, 2)
                )  # The second token lets listeners see the prompt's last pass.
            seconds = time.perf_counter() - start
        finally:
            is_over.set()
        return Row(side, [seconds], 0, is_peer=False, figures=gaps_of(list(listening), start))


def run(setup: Setup) -> list[Table]:
    folder = model_folder(setup.named_model or MODEL)
    crowds, interrupted = [], []
    if setup.begin("Shoal, with SplitFuse"):
        with shoal(folder) as server:
            crowds.append(crowd("Shoal", server, folder))
            interrupted.append(interruptions("SplitFuse on", server, folder))
    if setup.begin("Shoal, without SplitFuse"):
        # A budget that holds any prompt whole.
        with shoal(folder, "--max-batch-tokens", 2 * LONG_PROMPT_TOKENS) as server:
            interrupted.append(interruptions("SplitFuse off", server, folder))
    settings = LLAMA_SETTINGS[setup.round % len(LLAMA_SETTINGS)]
    if setup.begin(side := f"llama-server {settings}"):
        with llama_server(folder, settings) as server:
            crowds.append(crowd(side, server, folder))
    return [
        Table(
            f"{CLIENTS} clients, {PROMPT_TOKENS} tokens in and {NEW_TOKENS} out; the rate is of those out",
            crowds,
            CLIENTS * NEW_TOKENS,
        ),
        Table(
            f"{LONG_PROMPTS} prompts of {LONG_PROMPT_TOKENS} tokens, as {LISTENERS} other clients see them",
            interrupted,
            LONG_PROMPTS * LONG_PROMPT_TOKENS,
        ),
    ]
