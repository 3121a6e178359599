"""A crowd of clients among malformed requests, with schemas, forced tools, adapters and speculation on."""

import itertools
import json
import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest
from cluster import wait_until
from conftest import is_sanitized
from response_streams import RESPONSES, named_events, parts_in, replay
from servers import NAME, PATIENCE, events, message, response, serving
from test_serve import CHAT, COMPLETE, talking_model, tokenizer_of
from test_serve_limits import paths_in, replaced, send_malformed
from tiny_models import tiny_adapter

RANKS = {"a": 2, "b": 5, "c": 8}
SCHEMAS = [
    {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    for properties in (
        {"sky": {"enum": ["clear", "grå", None]}, "is_windy": {"type": "boolean"}},
        {"note": {"type": "string", "maxLength": 6}, "n": {"type": "integer", "minimum": -5, "maximum": 40}},
        {"codes": {"type": "array", "items": {"type": "string", "pattern": "^[A-C]{2}$"}, "maxItems": 3}},
    )
]
FUNCTIONS = [{"name": f"f{at}", "parameters": schema, "strict": True} for at, schema in enumerate(SCHEMAS)]
CHOICES = ["yes", "no", "日本語"]
KINDS = [(COMPLETE, kind) for kind in ("free", "schema", "choice")]
KINDS += itertools.product([CHAT, RESPONSES], ["free", "schema", "required", "named"])
ODD_VALUES = [
    None,
    True,
    0,
    -1,
    1e300,
    2**64 - 1,
    "",
    "a",
    "(",
    "#",
    [],
    {},
    [None],
    {"a": []},
    {"$ref": "#"},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = talking_model(tmp_path_factory.mktemp("talker") / "model")
    end = tokenizer_of(folder).token_to_id("</s>")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end}))
    return folder


@pytest.fixture(scope="module")
def adapters(model):
    return ["--lora-modules", *(f"{name}={tiny_adapter(model, r=rank)}" for name, rank in RANKS.items())]


class Case:
    """A valid request. Its prompt repeats itself, and shares its start with others."""

    def __init__(self, number):
        rng = random.Random(number)
        (self.route, self.kind), self.at = KINDS[number % len(KINDS)], rng.randrange(len(SCHEMAS))
        text = "The tokens of the text. " * rng.randint(1, 6) + f"A secret {number}"
        self.body = {"model": rng.choice([NAME, *RANKS]), "seed": number, "temperature": rng.choice([0, 1])}
        self.body[{RESPONSES: "max_output_tokens"}.get(self.route, "max_tokens")] = rng.randint(
            30, 60 if self.kind == "free" else 300
        )
        prompts = {COMPLETE: "prompt", CHAT: "messages", RESPONSES: "input"}
        self.body[prompts[self.route]] = (
            text if self.route == COMPLETE else [{"role": "user", "content": text}]
        )
        self.body |= self.constraint()

    def typed(self, kind, members):
        return {"type": kind} | (members if self.route == RESPONSES else {kind: members})

    def constraint(self):
        if self.kind == "schema":
            form = self.typed("json_schema", {"name": "a", "strict": True, "schema": SCHEMAS[self.at]})
            return {"text": {"format": form}} if self.route == RESPONSES else {"response_format": form}
        if self.kind in ("required", "named"):
            named = self.typed("function", {"name": f"f{self.at}"})
            tools = [self.typed("function", function) for function in FUNCTIONS]
            choice = named if self.kind == "named" else "required"
            # A random model that may make several calls goes on until it is cut off.
            return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": self.at == 0}
        return {"structured_outputs": {"choice": CHOICES}} if self.kind == "choice" else {}

    def read(self, reply, streams):
        """The reasoning, the text, the calls, whether it stopped by itself, and the number of tokens."""
        if self.route == RESPONSES:
            whole = replay(list(named_events(reply))) if streams else json.load(reply)
            return *parts_in(whole), whole["status"] == "completed", whole["usage"]["output_tokens"]
        chunks = list(events(reply)) if streams else [json.load(reply)]
        choices = [choice for chunk in chunks for choice in chunk["choices"]]
        deltas = [one.get("delta", one.get("message", {"content": one.get("text")})) for one in choices]
        texts = ["".join(delta.get(key) or "" for delta in deltas) for key in ("reasoning", "content")]
        calls = []
        for function in (call["function"] for delta in deltas for call in delta.get("tool_calls", [])):
            name, start = (function["name"], "") if function.get("name") else calls.pop()
            calls.append((name, start + function["arguments"]))
        return (
            *texts,
            calls,
            choices[-1]["finish_reason"] != "length",
            chunks[-1]["usage"]["completion_tokens"],
        )

    def ask(self, server, streams=False, hangs_up=False, **more):
        more |= {"stream": True, "stream_options": {"include_usage": True}} if streams else {}
        with server.send(message(self.route, self.body | more)) as connection:
            if hangs_up:
                return streams and connection.recv(2000)
            with response(connection) as reply:
                assert reply.status == 200, reply.read()
                return self.read(reply, streams)

    def check(self, reply):
        """Returns whether there was a constraint to check."""
        _, text, calls, has_stopped, _ = reply
        if not has_stopped or self.kind == "free":
            return False
        if self.kind == "choice":
            assert text in CHOICES
        elif self.kind == "schema":
            jsonschema.validate(json.loads(text), SCHEMAS[self.at])
        else:
            assert calls and (self.kind == "required" or [name for name, _ in calls] == [f"f{self.at}"])
            for name, arguments in calls:
                jsonschema.validate(json.loads(arguments), SCHEMAS[int(name[1:])])
        return True

    def send_damaged(self, server, rng):
        body = self.body | {key: 3 for key in self.body if key.startswith("max_")}
        text = json.dumps(body).encode()
        if rng.random() < 0.2:
            assert server.ask(self.route, text[: rng.randrange(len(text))])[0] == 400
        else:
            path = rng.choice(list(paths_in(body)))
            damaged = replaced(body, path, rng.choice(ODD_VALUES))
            status, reply = server.ask(self.route, damaged)
            assert status in (200, 400) or (status, path) == (404, ("model",)), (damaged, reply)


def soak(model, adapters, drafts, case_count, rounds):
    """Each of `rounds` sends every case once. Returns the server's memory after each."""
    cases = [Case(number) for number in range(case_count)]
    flags = [*adapters, "--max-length", 1200, "--speculate"]
    with serving(model, *flags, "off") as plain:
        solo = [case.ask(plain, cache_salt=str(number)) for number, case in enumerate(cases)]
    checked = {case.kind for case, reply in zip(cases, solo, strict=True) if case.check(reply)}
    assert checked == {"schema", "choice", "required", "named"}

    def client(number, seed):
        rng = random.Random(f"{number} {seed}")
        hangs_up = rng.random() < 0.25
        reply = cases[number].ask(server, streams=rng.random() < 0.5, hangs_up=hangs_up)
        assert hangs_up or reply == solo[number], cases[number].body
        for _ in range(3):
            cases[number].send_damaged(server, rng)

    memory = []
    with serving(model, *flags, drafts, "--kv-cache-tokens", 3072) as server:
        for seed in rounds:
            with ThreadPoolExecutor(
                [24, 3, 1][seed % 3]
            ) as clients:  # A full batch leaves no room for drafts.
                malformed = clients.submit(send_malformed, server, seed, case_count)
                list(clients.map(client, range(case_count), itertools.repeat(seed)))
                malformed.result()
            assert wait_until(server.is_idle, PATIENCE)
            memory.append(server.memory())
        seen = server.metrics()
        print(f"\n{len(memory)} rounds:", {name: count for name, count in seen.items() if "_total" in name})
        assert not [name for name in seen if 'status="5' in name]
        assert seen['sequences_finished_total{reason="error"}'] == 0 and "secret" not in server.log()
        assert seen["prefix_cache_hits_total"] > 0 and seen["accepted_tokens_total"] > 0
    return memory


def test_a_short_soak(model, adapters):
    soak(model, adapters, "ngram", case_count=33, rounds=range(2))


@pytest.mark.heavy
@pytest.mark.parametrize("drafter", ["ngram", "model"])
def test_a_long_soak_leaves_memory_flat(model, adapters, drafter):
    """SHOAL_SOAK_SECONDS sets its length."""

    def rounds():
        end = time.monotonic() + float(os.environ.get("SHOAL_SOAK_SECONDS", 120))
        yield from itertools.takewhile(lambda seed: seed < 6 or time.monotonic() < end, itertools.count())

    memory = soak(model, adapters, model if drafter == "model" else drafter, case_count=110, rounds=rounds())
    print("MiB after each round:", *(f"{size / 2**20:.1f}" for size in memory))
    half = len(memory) // 2
    assert max(memory[half:]) - max(memory[:half]) < 4 << 20 or is_sanitized()
