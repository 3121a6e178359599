"""Starts `shoal serve` on loopback, and talks to it through the official client or byte by byte."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import openai
from conftest import SHOAL, children

PATIENCE = 60
NAME = "tiny/model"


def message(path, body=None, *headers):
    """The bytes of a GET, or of a POST if there is a body."""
    data = body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()
    start = f"{'GET' if body is None else 'POST'} {path} HTTP/1.1"
    return "\r\n".join([start, f"Content-Length: {len(data)}", *headers, "", ""]).encode() + data


def response(connection):
    """With its head read."""
    reply = http.client.HTTPResponse(connection)
    reply.begin()
    return reply


def events(reply):
    """The data of each server-sent event, up to [DONE]."""
    while line := reply.readline():
        assert line.startswith(b"data: ") and reply.readline() == b"\n"
        if line != b"data: [DONE]\n":
            yield json.loads(line.removeprefix(b"data: "))


class Server:
    def __init__(self, process, log):
        self.process, self._log = process, log
        line = re.fullmatch(r"listening on (http://[\d.]+:(\d+))\n", process.stdout.readline())
        assert line, self.log()
        self.url, self.port = line[1], int(line[2])
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key="no", max_retries=0, timeout=PATIENCE)

    def log(self):
        return Path(self._log.name).read_text()

    def send(self, data=b""):
        """A new connection, on which `data` has been sent."""
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=PATIENCE)
        connection.sendall(data)
        return connection

    def ask(self, path, body=None, *headers):
        """The status and the body, which is parsed if it is JSON."""
        with self.send(message(path, body, *headers)) as connection, response(connection) as reply:
            is_json = reply.headers["Content-Type"] == "application/json"
            return reply.status, json.load(reply) if is_json else reply.read().decode()

    def metrics(self):
        lines = re.findall(r"^shoal_(\S+) (\S+)$", self.ask("/metrics")[1], re.MULTILINE)
        return {name: float(value) for name, value in lines}

    def is_idle(self):
        now = self.metrics()
        return now["num_requests_running"] == now["num_requests_waiting"] == now["kv_cache_usage_perc"] == 0

    def memory(self):
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return 1024 * int(re.search(r"RssAnon:\s*(\d+)", status)[1])

    def ranks(self):
        """The process ids, in the order of their ranks."""
        return children(*children(self.process.pid))


@contextlib.contextmanager
def serving(model, *flags, threads=1, **options):
    words = [
        SHOAL,
        "serve",
        "--model",
        model,
        "--port",
        0,
        "--served-model-name",
        NAME,
        "--threads",
        threads,
        *flags,
    ]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(
            list(map(str, words)),
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            start_new_session=True,
            **options,
        ) as process,
    ):
        try:
            server = Server(process, log)
            with server.client:
                yield server
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
