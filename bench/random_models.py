"""Models in the shapes of published ones, with random weights. Speed does not depend on their values."""

import functools
import json
import tempfile
from pathlib import Path
from typing import Any

from bench.sides import peer_python, progress, run_peer

CONFIGS: dict[str, dict[str, Any]] = {
    "Qwen3.5-0.8B": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "linear_key_head_dim": 128,
        "linear_value_head_dim": 128,
        "max_position_embeddings": 262_144,
        "rope_parameters": {
            "rope_type": "default",
            "rope_theta": 1e7,
            "partial_rotary_factor": 0.25,
            "mrope_section": [11, 11, 10],
            "mrope_interleaved": True,
        },
        "tie_word_embeddings": True,
    },
    "Gemma-3-270M": {
        "model_type": "gemma3_text",
        "vocab_size": 262_144,
        "hidden_size": 640,
        "intermediate_size": 2048,
        "num_hidden_layers": 18,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "head_dim": 256,
        "query_pre_attn_scalar": 256,
        "sliding_window": 512,
        "max_position_embeddings": 32_768,
    },
}


def home() -> Path:
    return peer_python().parents[1] / "random-models"


@functools.cache
def folder(label: str) -> Path:
    """It is written on first use, and kept in the peers' environment."""
    model = home() / label
    if not model.exists():
        progress(f"Writing random weights in the shapes of {label}")
        home().mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home()) as scratch:
            run_peer("write_random_model", json.dumps(CONFIGS[label]), Path(scratch, label))
            Path(scratch, label).rename(model)
    return model
