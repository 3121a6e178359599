"""Who may use `shoal serve`, and what its clients can learn of each other."""

import ctypes
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import NAME, message, response, serving
from test_serve import CHAT, COMPLETE, HELLO, talking_model

SHORT = {"prompt": "a", "max_tokens": 1}
REQUESTS = {
    COMPLETE: SHORT,
    CHAT: {"messages": HELLO, "max_tokens": 1},
    "/mii/model-mii-deployment": {"prompts": "a", "max_new_tokens": 1},
    **dict.fromkeys(["/v1/models", f"/v1/models/{NAME}", "/health", "/healthz", "/metrics"]),
}
PAGE = "https://chat.example.com"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return talking_model(tmp_path_factory.mktemp("talker") / "model")


@pytest.fixture(scope="module")
def server(model):
    with serving(model, "--allow-terminate") as started:
        yield started


def statuses(server, *headers):
    return {server.ask(path, body, *headers)[0] for path, body in REQUESTS.items()}


def reply_to(server, data):
    with server.send(data) as connection, response(connection) as reply:
        return reply.status, reply.headers


def preflight(server, origin):
    asking = ["Access-Control-Request-Method: POST", "Access-Control-Request-Headers: authorization"]
    return reply_to(server, message(CHAT, None, f"Origin: {origin}", *asking).replace(b"GET", b"OPTIONS", 1))


def test_local_clients_need_no_flag(server):
    for host in ("localhost", "127.0.0.1", "[::1]", "LocalHost", socket.gethostname()):
        assert statuses(server, f"Host: {host}:{server.port}") == {200}, host
    assert statuses(server, "Host: localhost:9999") == {200}  # As through a tunnel.
    assert statuses(server, f"Host: 127.0.0.1:{server.port}", f"Origin: {server.url}") == {200}


def test_foreign_pages_and_names_are_refused_on_every_route(server):
    own = f"Host: 127.0.0.1:{server.port}"
    origins = ["http://shop.example.com", "null", "", "http://localhost:3000", f"{server.url}.example.com"]
    hosts = ["shop.example.com", "localhost.example.com", "127.0.0.1.example.com", "10.1.2.3", "shop", ""]
    cases = [(own, f"Origin: {origin}") for origin in origins] + [(f"host: {host}",) for host in hosts]
    rebound = f"shop.example.com:{server.port}"
    cases += [(f"Host: {rebound}", f"Origin: http://{rebound}"), (own, f"Host: {rebound}")]
    cases += [(own, f"Origin: {server.url}", f"Origin: {PAGE}")]
    for headers in cases:
        assert statuses(server, *headers) == {403}, headers
        assert server.ask("/terminate", None, *headers)[0] == 403, headers
    status, headers = preflight(server, PAGE)
    assert status == 403 and "Access-Control-Allow-Origin" not in headers
    assert "--allowed-origins" in server.ask(COMPLETE, SHORT, f"Origin: {PAGE}")[1]["error"]["message"]


def test_an_image_or_a_link_cannot_stop_the_server(server):
    for header in ("Sec-Fetch-Site: cross-site", f"Referer: {PAGE}/", "User-Agent: Mozilla/5.0"):
        assert server.ask("/terminate", None, "Host: localhost", header)[0] == 403
    assert server.ask(COMPLETE, SHORT)[0] == 200


def test_an_allowed_page_can_read_every_reply(model):
    origins = ["--allowed-origins", f"{PAGE}:443/,http://[::1]:3000"]
    hosts = ["--allowed-hosts", "llm.example.com,*.example.org,[fd00::7]:81"]
    with serving(model, *origins, *hosts, "--api-keys", "sesame") as server:
        key = "Authorization: Bearer sesame"
        for origin in (PAGE, "http://[::1]:3000"):
            status, headers = preflight(server, origin)
            assert (status, headers["Access-Control-Allow-Origin"]) == (200, origin)
            assert "POST" in headers["Access-Control-Allow-Methods"]
            assert "Authorization" in headers["Access-Control-Allow-Headers"]
        for body, extra, expected in [
            (SHORT, key, 200),
            (SHORT | {"stream": True}, key, 200),
            ({}, key, 400),
            (SHORT, "Accept: */*", 401),
        ]:
            status, headers = reply_to(server, message(COMPLETE, body, f"Origin: {PAGE}", extra))
            assert (status, headers["Access-Control-Allow-Origin"]) == (expected, PAGE)
        for host in ("LLM.example.com:8443", "a.example.org", "[fd00:0::7]:81", "localhost"):
            assert statuses(server, key, f"Host: {host}") == {200}, host
        for host in ("a.llm.example.com", "badexample.org", "[fd00::7]:82"):
            assert statuses(server, key, f"Host: {host}", f"Origin: {PAGE}") == {403}, host
        for origin in ("http://chat.example.com", f"{PAGE}:444", f"{PAGE}.example.net"):
            assert statuses(server, key, f"Origin: {origin}") == {403}, origin


def test_a_server_for_other_machines_takes_addresses_and_private_names(model):
    def in_a_network_of_its_own():
        new_network = 0x40000000  # It holds for this thread, and for the processes that it starts.
        if ctypes.CDLL(None).unshare(new_network) != 0:
            pytest.skip("network namespaces cannot be made here")
        subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
        with serving(model, "--host", "0.0.0.0") as server:
            for host in ("10.1.2.3:8000", "[fd00::7]", "gpu7", "llm.default.svc.cluster.local", "localhost"):
                assert statuses(server, f"Host: {host}") == {200}, host
            assert statuses(server, "Host: shop.example.com") == {403}
            assert statuses(server, "Host: 10.1.2.3:8000", "Origin: http://10.1.2.4:8000") == {403}

    with ThreadPoolExecutor(1) as thread:
        thread.submit(in_a_network_of_its_own).result()


def test_only_one_key_and_salt_share_the_prefix_cache(model):
    text = "The tokens of the text. " * 20
    bodies = {
        COMPLETE: {"prompt": text, "max_tokens": 1},
        CHAT: {"messages": [{"role": "user", "content": text}], "max_tokens": 1},
        "/mii/model-mii-deployment": {"prompts": "Other " + text, "max_new_tokens": 1},
    }
    with serving(model, "--api-keys", "a,b") as server:

        def hits(path, key, **salt):
            before = server.metrics()["prefix_cache_hits_total"]
            assert server.ask(path, bodies[path] | salt, f"Authorization: Bearer {key}")[0] == 200
            return server.metrics()["prefix_cache_hits_total"] - before

        for path in bodies:
            salts = [{}] if "mii" in path else [{}, {"cache_salt": "x"}, {"cache_salt": "y"}]
            clients = [(key, salt) for key in "ab" for salt in salts]
            assert not any(hits(path, key, **salt) for key, salt in clients), path
            assert all(hits(path, key, **salt) >= 64 for key, salt in clients), path
