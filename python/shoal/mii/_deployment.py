"""A `shoal serve` that outlives the script which started it, and that other scripts find by name."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import threading
import time
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import _shoal_installation

from shoal import _native
from shoal.mii._options import DeploymentOptions, ModelOptions, read_model_options, take_fields
from shoal.mii._response import GenerationFinishReason, Response


class DeploymentNotFoundError(_native.InputError):
    pass


class MIIClient:
    def __init__(self, name: str) -> None:
        self.deployment_name = name
        self._record = json.loads(_file_of(name, ".json").read_text())

    def generate(
        self,
        prompts: str | Sequence[str],
        streaming_fn: Callable[[list[Response]], object] | None = None,
        **generate_kwargs: Any,
    ) -> list[Response] | None:
        """`streaming_fn`, if given, gets each token's text, and then an empty text with the finish reason."""
        parameters = self._record.get("defaults", {}) | generate_kwargs
        with self._post({"prompts": prompts, **parameters, "stream": streaming_fn is not None}) as answer:
            if streaming_fn is None:
                return [Response.from_msg_dict(fields) for fields in json.load(answer)]
            for response in _read_stream(answer):
                streaming_fn([response])
        return None

    __call__ = generate

    def terminate_server(self) -> None:
        """Returns once the requests in progress are answered and the server has ended."""
        self._require_running()
        # Unlike a route, a signal is open only to the user who started the server.
        os.kill(self._record["process"], signal.SIGTERM)
        while _is_running(self._record):
            time.sleep(0.02)
        for suffix in (".json", ".log"):
            _file_of(self.deployment_name, suffix).unlink(missing_ok=True)

    def _require_running(self) -> None:
        if not _is_running(self._record):
            log = _file_of(self.deployment_name, ".log")
            raise DeploymentNotFoundError(f"the deployment {self.deployment_name} has ended; see {log}")

    @contextlib.contextmanager
    def _post(self, body: object) -> Iterator[http.client.HTTPResponse]:
        self._require_running()
        path = f"/mii/{urllib.parse.quote(self.deployment_name)}"
        headers = {"Content-Type": "application/json"}
        if keys := os.environ.get("SHOAL_API_KEYS"):
            headers["Authorization"] = f"Bearer {keys.split(',')[0]}"
        with contextlib.closing(http.client.HTTPConnection(self._record["address"])) as connection:
            connection.request("POST", path, json.dumps(body), headers)
            answer = connection.getresponse()
            if answer.status != http.HTTPStatus.OK:
                kind = _native.InputError if answer.status == http.HTTPStatus.BAD_REQUEST else RuntimeError
                raise kind(json.load(answer)["error"]["message"])
            yield answer


def _read_stream(answer: http.client.HTTPResponse) -> Iterator[Response]:
    for line in answer:
        if not line.startswith(b"data: "):
            continue
        event = json.loads(line.removeprefix(b"data: "))
        if "error" in event:
            raise RuntimeError(event["error"]["message"])
        (fields,) = event
        yield Response.from_msg_dict(fields | {"finish_reason": GenerationFinishReason.NONE})
        if fields["finish_reason"] != GenerationFinishReason.NONE:
            yield Response.from_msg_dict(fields | {"generated_text": ""})
            return
    raise RuntimeError("the server ended the stream before the response was complete")


def serve(
    model_name_or_path: str | os.PathLike[str] = "",
    model_config: dict[str, Any] | None = None,
    mii_config: dict[str, Any] | None = None,
    **kwargs: Any,
) -> MIIClient:
    """Returns once the model is loaded. The server runs until a client's `terminate_server`."""
    given = dict(mii_config or {})
    given |= given.pop("model_config", {}) | (model_config or {}) | kwargs
    deployment = DeploymentOptions(**take_fields(DeploymentOptions, given))
    model = read_model_options(model_name_or_path, given)
    if model.tokenizer is not None:
        raise NotImplementedError(
            "a deployment uses the model's own tokenizer; copy that one into its folder"
        )
    name = deployment.deployment_name or _default_name(model.model_name_or_path)
    if _is_deployed(name):
        raise _native.InputError(f"the deployment {name} is running; use mii.client, or terminate it first")
    _start(name, _command(name, model, deployment), model.call_defaults())
    return MIIClient(name)


def client(model_or_deployment_name: str | os.PathLike[str]) -> MIIClient:
    given = os.fspath(model_or_deployment_name)
    for name in (given, _default_name(given)):
        if _is_deployed(name):
            return MIIClient(name)
    raise DeploymentNotFoundError(
        f"no deployment of {given} is running on this host; start one with mii.serve"
    )


def _command(name: str, model: ModelOptions, deployment: DeploymentOptions) -> list[str]:
    is_public = deployment.enable_restful_api  # Clients use the same routes, so there is only one port.
    flags = {
        "model": model.model_name_or_path,
        "deployment-name": name,
        "host": deployment.restful_api_host if is_public else "127.0.0.1",
        "port": deployment.restful_api_port if is_public else deployment.port_number,
        "allowed-origins": _comma_list(deployment.allowed_origins),
        "allowed-hosts": _comma_list(deployment.allowed_hosts),
        "generation-config": model.generation_config,
        "dtype": model.dtype,
        "quantize": model.quantize,
        "tensor-parallel": model.tensor_parallel,
        "max-length": model.max_length,
        "kv-cache-tokens": model.kv_cache_tokens,
        "max-batch-tokens": model.max_batch_tokens,
        "speculate": model.speculate,
    }
    words = [f"--{flag}={value}" for flag, value in flags.items() if value is not None]
    # MII's RESTful API has /terminate. Other machines need a key for it.
    if is_public and (flags["host"] in ("localhost", "127.0.0.1", "::1") or os.environ.get("SHOAL_API_KEYS")):
        words.append("--allow-terminate")
    return [str(_shoal_installation.program()), "serve", *words]


def _comma_list(items: str | Sequence[str] | None) -> str | None:
    return (items if isinstance(items, str) else ",".join(items or ())) or None


def _start(name: str, command: list[str], defaults: dict[str, Any]) -> None:
    log = _file_of(name, ".log")
    log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    # This script may be a rank of some job, but the server is not.
    of_a_rank = _native.rank_variable_names()
    variables = {key: value for key, value in os.environ.items() if key not in of_a_rank}
    with log.open("w") as errors:
        server = subprocess.Popen(
            command,
            env=variables,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            start_new_session=True,
        )
    assert server.stdout is not None
    try:
        with server.stdout:
            address = server.stdout.readline().strip().partition("http://")[2]
    except BaseException:
        server.terminate()
        server.wait()
        raise
    if not address:
        kind = _native.InputError if server.wait() == 2 else RuntimeError
        reason = log.read_text().strip()
        log.unlink()
        raise kind(f"the server did not start: {reason}")
    record = {"address": address, "process": server.pid, "started": _start_time(server.pid)}
    _file_of(name, ".json").write_text(json.dumps(record | {"defaults": defaults}))
    threading.Thread(target=server.wait, daemon=True).start()  # So that it leaves no zombie.


def _default_name(model: str) -> str:
    return f"{Path(model).name}-mii-deployment"


def _file_of(name: str, suffix: str) -> Path:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return (
        cache / "shoal" / "deployments" / socket.gethostname() / (urllib.parse.quote(name, safe="") + suffix)
    )


def _is_deployed(name: str) -> bool:
    record = _file_of(name, ".json")
    return record.exists() and _is_running(json.loads(record.read_text()))


def _is_running(record: dict[str, Any]) -> bool:
    return record["started"] is not None and _start_time(record["process"]) == record["started"]


def _start_time(process: int) -> str | None:
    """Distinguishes a process from a later one with the same id. None once it has ended."""
    try:
        state, *fields = Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
    except OSError:
        return None
    return None if state == "Z" else fields[18]
