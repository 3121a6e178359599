"""MII's model and deployment options, and the few that Shoal adds."""

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from shoal import _native
from shoal._dtypes import dtype_name
from shoal.utils.logging import log_dist

# Shoal's ranks need no ports, and its server is one process.
_WITHOUT_EFFECT = {
    *("torch_dist_port", "zmq_port_number", "sync_debug", "profile_model_time", "device_map", "task"),
    *("restful_processes", "inference_engine_config"),
}


class UnknownArgument(_native.InputError):
    pass


@dataclasses.dataclass
class ModelOptions:
    model_name_or_path: str = ""
    tokenizer: str | None = None
    generation_config: str | None = None
    tensor_parallel: int | None = None
    max_length: int | None = None
    skip_special_tokens: bool = False
    dtype: str = "fp16"
    quantize: str | None = None
    kv_cache_tokens: int | None = None
    max_batch_tokens: int | None = None
    speculate: str | None = None

    def call_defaults(self) -> dict[str, Any]:
        return {"skip_special_tokens": self.skip_special_tokens}


@dataclasses.dataclass
class DeploymentOptions:
    deployment_name: str = ""
    port_number: int = 50050
    enable_restful_api: bool = False
    restful_api_host: str = "localhost"
    restful_api_port: int = 51080
    allowed_origins: str | Sequence[str] = ()
    allowed_hosts: str | Sequence[str] = ()


def take_fields(kind: type, given: dict[str, Any]) -> dict[str, Any]:
    """Removes from `given` those that the dataclass has."""
    return {field.name: given.pop(field.name) for field in dataclasses.fields(kind) if field.name in given}


def read_model_options(model: str | os.PathLike[str], given: dict[str, Any]) -> ModelOptions:
    """Anything in `given` that is not a model option is an error."""
    options = ModelOptions(**take_fields(ModelOptions, given))
    options.model_name_or_path = os.fspath(model or options.model_name_or_path)
    if not options.model_name_or_path:
        raise _native.InputError("name a model: a Hugging Face folder or a hub name")
    options.dtype = dtype_name(options.dtype)
    if options.speculate is not None:
        options.speculate = os.fspath(options.speculate)
    if not isinstance(options.tokenizer, str | os.PathLike | None):
        raise _native.InputError("tokenizer must be a folder that has a tokenizer.json")
    if given.pop("quantization_mode", None):
        raise NotImplementedError('Shoal does not have quantization_mode; use quantize="int8" or "int4"')
    if given.pop("replica_num", 1) != 1 or given.pop("hostfile", None):
        raise NotImplementedError("Shoal does not have replicas or a hostfile; start a deployment for each")
    if unknown := sorted(given.keys() - _WITHOUT_EFFECT):
        known = ", ".join(field.name for field in dataclasses.fields(ModelOptions))
        raise UnknownArgument(f"unknown options: {', '.join(unknown)}; a model's options are {known}")
    if given:
        log_dist(f"note: these options have no effect: {', '.join(sorted(given))}", [0])
    return options
