"""DeepSpeed's Python API on Shoal's engine: `import shoal as deepspeed`."""

from shoal import _check_build  # noqa: F401

# isort: split
from shoal import accelerator, checkpoint, comm, ops, runtime, utils, zero
from shoal._autotp import tp_model_init
from shoal._engine.engine import DeepSpeedEngine
from shoal._engine.initialize import add_config_arguments, initialize
from shoal._inference import InferenceEngine, init_inference
from shoal._lacking import (
    DeepSpeedTransformerConfig,
    DeepSpeedTransformerLayer,
    PipelineEngine,
    PipelineModule,
    moe,
    pipe,
)
from shoal.accelerator import get_accelerator
from shoal.comm import init_distributed
from shoal.runtime.activation_checkpointing import checkpointing
from shoal.utils import OnDevice, log_dist, logger

__version__ = "0.1.0"

__all__ = [
    "DeepSpeedEngine",
    "DeepSpeedTransformerConfig",
    "DeepSpeedTransformerLayer",
    "InferenceEngine",
    "OnDevice",
    "PipelineEngine",
    "PipelineModule",
    "accelerator",
    "add_config_arguments",
    "checkpoint",
    "checkpointing",
    "comm",
    "get_accelerator",
    "init_distributed",
    "init_inference",
    "initialize",
    "log_dist",
    "logger",
    "moe",
    "ops",
    "pipe",
    "runtime",
    "tp_model_init",
    "utils",
    "zero",
]
