"""`shoal serve` with clients that hang up, stall, flood it or send nonsense, and how it ends."""

import contextlib
import itertools
import json
import os
import random
import resource
import select
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from cluster import wait_until
from conftest import SHOAL, is_sanitized
from generations import generate, random_ids
from servers import NAME, PATIENCE, events, message, response, serving
from test_serve import CHAT, COMPLETE, HELLO, TOOLS, VERBATIM, complete, talking_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

ROOMY = ["--max-length", 10**6, "--kv-cache-tokens", 4 * 10**6]
ENDLESS = {"prompt": "a", "max_tokens": 999_000}
SHORT = {"prompt": "a", "max_tokens": 2}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return talking_model(tmp_path_factory.mktemp("talker") / "model")


def is_closed(connection):
    """Waits for that."""
    with contextlib.suppress(ConnectionResetError):
        return connection.recv(1) == b""
    return True


def run_crowd(server, model):
    """64 clients at once, of which a third hang up: while they wait, or after a few tokens."""
    rng = random.Random(0)
    start = random_ids(32, seed=99)
    prompts = [start[: 32 * (seed % 2)] + random_ids(rng.randint(1, 60), seed) for seed in range(64)]
    rows = [
        {"input_ids": ids, "seed": 1, "top_k": 0, "max_new_tokens": rng.randint(40, 120)} for ids in prompts
    ]
    solo = generate(model, rows, "--max-batch-tokens", 1)  # So one sequence runs at a time.

    def client(index):
        streams = index % 2 == 0
        asked = {
            "prompt": prompts[index],
            "seed": 1,
            "max_tokens": rows[index]["max_new_tokens"],
            "stream": streams,
        }
        with server.send(message(COMPLETE, asked | VERBATIM)) as connection:
            if index % 3 == 0 and not streams:
                return
            with response(connection) as reply:
                assert reply.status == 200
                parts = (
                    itertools.islice(events(reply), 5 if index % 3 == 0 else None)
                    if streams
                    else [json.load(reply)]
                )
                text, expected = (
                    "".join(part["choices"][0]["text"] for part in parts),
                    solo[index]["generated_text"],
                )
        assert expected.startswith(text) if index % 3 == 0 else text == expected

    def run():
        with ThreadPoolExecutor(64) as clients:
            list(clients.map(client, range(64)))
        assert wait_until(server.is_idle, PATIENCE)

    run()
    return run


GOOD = {"prompt": "a secret", "messages": HELLO, "tools": TOOLS, "max_tokens": 1, "stop": ["x"], "n": 1}
TYPED = [
    "temperature",
    "top_p",
    "top_k",
    "n",
    "seed",
    "max_tokens",
    "stream",
    "stop",
    "logit_bias",
    "logprobs",
]
TYPED += ["model", "stream_options", "frequency_penalty", "ignore_eos", "stop_token_ids", "response_format"]
BAD_HTTP = [
    (b"\x00\xff\x16\x03\r\n\r\n", 400),
    (b"GET /health HTTP/9\r\n\r\n", 400),
    (b"GET /health HTTP/1.1\r\nno colon\r\n\r\n", 400),
    (b"POST /v1/completions HTTP/1.1\r\nContent-Length: -1\r\n\r\n", 400),
    (message(COMPLETE, b"{}", "Content-Length: 1"), 400),
    (message(COMPLETE, b"{}", "Transfer-Encoding: chunked"), 400),
    (b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n", 400),
    (b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nffffffff\r\n", 413),
    (b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1;" + b"x" * 70000, 431),
    (b"POST /v1/completions HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n", 413),
    (message("/health", None, "Filler: " + "x" * 40000), 431),
    (message('/%0d%0aSet-Cookie:%20a"%ff%', b"{}"), 404),
    (message("/health", b"{}"), 405),
    (message(CHAT), 405),
]


def malformed_body(rng):
    good = json.dumps(GOOD).encode()
    cut = rng.randrange(len(good))
    wrong = rng.choice([[[]], [{"a": None}], [1e300, "a"], [-(2**70)]])
    return rng.choice(
        [
            good[:cut],
            good[:cut] + b"\xff" + good[cut:],
            rng.randbytes(cut),
            b"[" * 100 * cut,
            good.replace(b"secret", b"\\ud800"),
            json.dumps(GOOD | {rng.choice(TYPED): wrong}).encode(),
            json.dumps(GOOD | {"prompt": wrong, "messages": wrong}).encode(),
            json.dumps(GOOD | {"max_tokens": 10**6}).encode(),
        ]
    )


def send_malformed(server, seed, count):
    rng = random.Random(seed)

    def assert_refused(connection, status):
        with response(connection) as reply:
            assert (reply.status, reply.headers["Set-Cookie"]) == (status, None)
            assert json.load(reply)["error"]["message"]

    with server.send() as kept:
        for _ in range(count):
            if rng.random() < 0.8:
                kept.sendall(message(rng.choice([COMPLETE, CHAT]), malformed_body(rng)))
                assert_refused(kept, 400)
            else:
                data, status = rng.choice(BAD_HTTP)
                with server.send(data) as connection:
                    assert_refused(connection, status)


def test_a_crowd_and_then_ten_thousand_malformed_requests(model):
    with serving(model, "--kv-cache-tokens", 512) as server:
        run_again = run_crowd(server, model)
        seen = server.metrics()
        assert seen["num_preemptions_total"] > 0 and seen['sequences_finished_total{reason="abandoned"}'] > 0
        send_malformed(server, seed=0, count=1000)
        settled = server.memory()
        send_malformed(server, seed=1, count=9000)
        assert server.memory() - settled < 512 << 10 or is_sanitized()  # Under 60 bytes a request.
        run_again()
        settled = server.memory()
        for _ in range(3):
            run_again()
        assert server.memory() - settled < 2 << 20 or is_sanitized()
        assert server.ask("/health") == (200, {"status": "ok"})
        assert "secret" not in server.log() and "secret" not in server.ask("/metrics")[1]


def paths_in(value, path=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*path, key)
            yield from paths_in(value[key], (*path, key))


def replaced(value, path, new):
    if not path:
        return new
    copy = value.copy()
    copy[path[0]] = replaced(value[path[0]], path[1:], new)
    return copy


def test_any_value_in_any_field_gets_an_answer_or_a_400(model):
    numbers = dict.fromkeys(
        ["temperature", "top_p", "top_k", "min_p", "repetition_penalty", "seed", "min_tokens"], 1
    )
    common = numbers | {"max_tokens": 2, "logit_bias": {"5": 1}, "stop_token_ids": [3], "stop": ["x"], "n": 1}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "{}"}}]}
    messages = [{"role": "user", "content": [{"type": "text", "text": "a"}]}, call]
    bodies = {
        COMPLETE: common | {"prompt": [[1, 2], "a"], "echo": True, "logprobs": 1},
        CHAT: common | {"messages": messages, "tools": TOOLS, "chat_template_kwargs": {"opening": "a"}},
        "/mii/model-mii-deployment": {
            "prompts": ["a"],
            "max_new_tokens": 2,
            "top_p": 1,
            "temperature": 1,
            "stop": ["x"],
        },
    }
    values = [None, True, 0, -1, 1, 1e-44, 1e-60, 1e300, 2**64 - 1, "", "a", [], {}, [None], {"a": []}]
    with serving(model, "--max-length", 200) as server:
        for route, body in bodies.items():
            assert server.ask(route, body)[0] == 200
            for path, value in itertools.product(paths_in(body), values):
                status, reply = server.ask(route, replaced(body, path, value))
                assert status in (200, 400), (route, path, value, reply)


def test_a_full_queue_refuses_and_a_hang_up_frees_its_place(model):
    with serving(model, *ROOMY, "--max-queue", 3) as server:
        with server.send(message(COMPLETE, ENDLESS | {"n": 2})):
            with server.send(message(COMPLETE, ENDLESS | {"stream": True})):
                assert wait_until(lambda: server.metrics()["num_requests_running"] == 3, PATIENCE)
                with pytest.raises(openai.RateLimitError, match="queue of 3 sequences is full"):
                    complete(server, "a")
                assert server.metrics()["kv_cache_usage_perc"] > 0 and server.ask("/health")[0] == 200
            assert wait_until(lambda: server.metrics()["num_requests_running"] == 2, PATIENCE)
            assert complete(server, "a").usage.completion_tokens == 16
        assert wait_until(server.is_idle, PATIENCE)
        seen = server.metrics()
        ends = [seen[f'sequences_finished_total{{reason="{reason}"}}'] for reason in ("length", "abandoned")]
        assert ends == [1, 3] and seen['http_responses_total{status="429"}'] == 1
        assert (
            seen["time_to_first_token_seconds_count"]
            == seen['time_to_first_token_seconds_bucket{le="+Inf"}']
            == 4
        )
        assert seen["inter_token_latency_seconds_count"] == seen["generation_tokens_total"] - 4


def test_idle_clients_give_way_when_connections_run_out(model):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (80, 80))

    with (
        serving(model, *ROOMY, "--client-timeout", 999, preexec_fn=few_files) as server,
        contextlib.ExitStack() as stack,
    ):
        busy = response(stack.enter_context(server.send(message(COMPLETE, ENDLESS | {"stream": True}))))
        idle = [
            stack.enter_context(server.send(message(COMPLETE, SHORT)[: index % 70])) for index in range(120)
        ]
        assert server.ask("/health")[0] == server.ask(COMPLETE, SHORT)[0] == 200
        assert is_closed(idle[0]) and next(events(busy)) and server.metrics()["num_requests_running"] == 1


def test_clients_that_stop_sending_or_reading_are_dropped(model):
    flood = ENDLESS | {"stream": True, "n": 4, "logprobs": 20}
    with (
        serving(model, *ROOMY, "--client-timeout", 1) as server,
        server.send(message(COMPLETE, flood)) as deaf,
        server.send() as silent,
        server.send(message(COMPLETE, SHORT)[:-1]) as unfinished,
    ):
        assert response(deaf).status == 200 and server.ask(COMPLETE, SHORT)[0] == 200
        assert is_closed(silent) and is_closed(unfinished)
        assert wait_until(server.is_idle, PATIENCE)


@pytest.mark.parametrize("framing", ["Content-Length: 4194304", "Transfer-Encoding: chunked"])
def test_unfinished_uploads_share_one_memory_limit(model, framing):
    head = f"POST {COMPLETE} HTTP/1.1\r\n{framing}\r\n\r\n" + ("400000\r\n" if "chunked" in framing else "")
    upload, small = head.encode() + b" " * 4_000_000, message(COMPLETE, SHORT)
    with serving(model) as server, contextlib.ExitStack() as stack:
        before = server.memory()
        patient = stack.enter_context(server.send(small[:-1]))
        stalled = [stack.enter_context(server.send(upload)) for _ in range(300)]
        assert server.ask("/health")[0] == server.ask(COMPLETE, SHORT)[0] == 200
        assert server.ask(COMPLETE, json.dumps(SHORT).encode().ljust(4_000_000))[0] == 200
        assert server.memory() - before < 200 << 20 or is_sanitized()
        patient.sendall(small[-1:])
        assert (response(patient).status, response(stalled[0]).status) == (200, 429)


@pytest.mark.exhaustive
def test_unfinished_replies_share_one_limit_on_log_probabilities(model):
    scored = ENDLESS | {"prompt": random_ids(950, seed=0), "n": 38, "echo": True, "logprobs": 20}
    with serving(model, *ROOMY) as server, contextlib.ExitStack() as stack:
        clients = [stack.enter_context(server.send(message(COMPLETE, scored))) for _ in range(3)]
        [first], _, _ = select.select(clients, [], [], PATIENCE)
        assert response(first).status == 429 and server.ask(COMPLETE, SHORT)[0] == 200


def test_the_corners_of_http(model):
    body = json.dumps(SHORT | {"stream": True}).encode()
    chunked = b"POST /v1/completions HTTP/1.1\r\nTransfer-Encoding: chunked\r\nExpect: 100-continue\r\n\r\n"
    with serving(model, "--max-body-bytes", 100) as server:
        with server.send(chunked) as connection:
            assert connection.recv(99) == b"HTTP/1.1 100 Continue\r\n\r\n"
            connection.sendall(b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n")
            assert len(list(events(response(connection)))) == 2
        # Three requests at once, of which the last is in a version without chunks.
        old = message(COMPLETE, body).replace(b"HTTP/1.1", b"HTTP/1.0")
        with server.send(
            message(COMPLETE, SHORT) + b"HEAD /healthz?a=1 HTTP/1.1\r\n\r\n" + old
        ) as connection:
            _, whole, head, stream = connection.makefile("rb").read().split(b"HTTP/1.1 200 OK")
        assert whole.endswith(b"}") and head.endswith(b"Content-Length: 2\r\n\r\n")
        assert b"\r\n\r\ndata: {" in stream and stream.endswith(b"}\n\ndata: [DONE]\n\n")
        with server.send(message(COMPLETE, b"{")) as connection:
            connection.shutdown(socket.SHUT_WR)
            assert response(connection).status == 400
        assert server.ask(COMPLETE, json.dumps(SHORT).encode().ljust(100))[0] == 200
        assert server.ask(COMPLETE, b" " * 101)[0] == server.ask(COMPLETE, b" " * 2**23)[0] == 413


def test_api_keys(model):
    with serving(model, "--allow-terminate", env=os.environ | {"SHOAL_API_KEYS": "sesame,abab"}) as server:
        for key in ("sesame", "abab"):
            assert server.client.with_options(api_key=key).completions.create(model=NAME, **SHORT).choices
        for key in ("sesam", "sesame1", "Sesame", "ab", "abababab", "sesame,abab"):
            with pytest.raises(openai.AuthenticationError):
                server.client.with_options(api_key=key).models.list()
        for header in ("Authorization: Bearer ", "Authorization: Basic  sesame", "Other: Bearer sesame"):
            assert {server.ask(path, None, header)[0] for path in ("/terminate", "/v1/models", "/no")} == {
                401
            }
        assert {server.ask(path)[0] for path in ("/health", "/healthz", "/metrics")} == {200}
        assert "sesam" not in server.log()
        with pytest.raises(ConnectionRefusedError):  # Another address of this machine than the default.
            socket.create_connection(("127.0.0.2", server.port))


@pytest.mark.parametrize("ranks", [1, 2])
def test_sigterm_finishes_what_has_begun(model, ranks):
    finite = {"prompt": "a", "max_tokens": 300, "stream": True}
    with (
        serving(model, *ROOMY, "--tensor-parallel", ranks, "--client-timeout", 999) as server,
        server.send() as idle,
        server.send(message(COMPLETE, finite)) as first,
    ):
        with (
            server.send(message(COMPLETE, ENDLESS | {"stream": True})) as second,
            response(second) as endless,
        ):
            reply = response(first)
            server.process.terminate()
            assert is_closed(idle)
            with pytest.raises(ConnectionRefusedError):
                server.send()
            assert len(list(events(reply))) == 300 and is_closed(first)
            made = server.process.poll(), len(list(itertools.islice(events(endless), 1000)))
            assert made == (None, 1000)
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.parametrize("busy", [True, False], ids=["busy", "idle"])
def test_a_killed_rank_fails_every_request_and_ends_the_server(model, busy):
    with serving(model, *ROOMY, "--tensor-parallel", 2) as server, contextlib.ExitStack() as stack:
        ranks = server.ranks()
        if busy:
            waiting = stack.enter_context(server.send(message(COMPLETE, ENDLESS)))
            stream = complete(server, "a", max_tokens=999_000, stream=True)
            assert wait_until(lambda: server.metrics()["num_requests_running"] == 2, PATIENCE)
        os.kill(ranks[1], signal.SIGKILL)
        if busy:
            with pytest.raises(openai.APIError, match="the engine has failed"):
                list(stream)
            assert response(waiting).status == 503
        assert server.process.wait(PATIENCE) == 1
        assert "rank 1 was killed" in server.log() and not any(
            os.path.exists(f"/proc/{pid}") for pid in ranks
        )


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ([], "Address already in use; choose another --host or --port"),
        (["--port", 0, "--max-length", 600, "--kv-cache-tokens", 512], "the KV cache holds 512 tokens"),
        (["--port", 65536], '--port: "65536" is not a whole number from 0 to 65535'),
        (["--port", 0, "--allowed-origins", "localhost:3000"], "write a scheme and a host"),
        (["--port", 0, "--allowed-hosts", "http://gpu7"], "write a name or an address"),
        (["--port", 0, "--api-keys", ""], "--api-keys has an empty key"),
        (["--port", 0, "--api-keys", "sesame, two"], "--api-keys may hold only ASCII, without spaces"),
    ],
)
def test_a_start_that_cannot_work_says_why(model, flags, reason):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        words = [SHOAL, "serve", "--model", model, *(flags or ["--port", taken.getsockname()[1]])]
        done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 2 and reason in done.stderr and "sesame" not in done.stderr
