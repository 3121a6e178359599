"""Small random models and data. No size is a multiple of a vector width, so every loop has a remainder."""

import functools
import json
import random
import shutil
import tempfile
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file

VOCABULARY = 97
MASKED = -100


def sizes(hidden, heads, kv_heads, intermediate):
    return {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": intermediate,
    }


FAMILIES = {
    "llama_tied": {"model_type": "llama", **sizes(60, 6, 2, 83), "tie_word_embeddings": True},
    "llama_biased": {
        "model_type": "llama",
        **sizes(39, 3, 3, 53),
        "head_dim": 14,
        "attention_bias": True,
        "mlp_bias": True,
    },
    "mistral": {"model_type": "mistral", **sizes(44, 2, 1, 71), "sliding_window": 5},
    "qwen2": {"model_type": "qwen2", **sizes(54, 3, 1, 37), "num_hidden_layers": 3, "rms_norm_eps": 1e-2},
    "qwen3": {"model_type": "qwen3", **sizes(38, 4, 2, 61), "head_dim": 18, "tie_word_embeddings": True},
}

_store = tempfile.TemporaryDirectory(prefix="shoal-tiny-models-")


def _built_once(build):
    """Turns `build(folder, ...)` into a function that returns the folder, which tests must not change."""
    folders = {}

    @functools.wraps(build)
    def folder_for(*args, **kwargs):
        key = repr((args, kwargs))
        if key not in folders:
            folder = Path(tempfile.mkdtemp(dir=_store.name))
            with torch.random.fork_rng():
                torch.manual_seed(0)
                build(folder, *args, **kwargs)
            folders[key] = folder
        return folders[key]

    return folder_for


@_built_once
def tiny_model(folder, family, dtype=torch.float32, max_shard_size="1GB", **overrides):
    """A model of one of FAMILIES; `overrides` are keys of its config."""
    settings = {
        "vocab_size": VOCABULARY,
        "num_hidden_layers": 2,
        "max_position_embeddings": 128,
        "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
    }
    config = transformers.AutoConfig.for_model(**settings | FAMILIES[family] | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config)
    # transformers starts with unit norms, zero biases and uniform attention, which would hide mistakes.
    for name, parameter in model.named_parameters():
        if parameter.ndim == 2:
            torch.nn.init.normal_(parameter, std=parameter.shape[1] ** -0.5)
        else:
            torch.nn.init.normal_(parameter, mean=0.0 if name.endswith("bias") else 1.0, std=0.3)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)


@_built_once
def tiny_adapter(folder, model, **options):
    """A PEFT adapter for the folder `model`, with both factors non-zero."""
    settings = {"r": 5, "lora_alpha": 7, "target_modules": "all-linear", "init_lora_weights": False}
    config = peft.LoraConfig(task_type="CAUSAL_LM", **settings | options)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), config)
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            if "modules_to_save" in name:  # So that reading the base model's copy instead shows.
                parameter.mul_(0.9)
    adapted.save_pretrained(folder, save_embedding_layers=False)


def copy_with_config(model, destination, without=(), **changes):
    """A copy of the folder `model` with an edited config.json."""
    shutil.copytree(model, destination)
    path = destination / "config.json"
    kept = {key: value for key, value in json.loads(path.read_text()).items() if key not in without}
    path.write_text(json.dumps(kept | changes))
    return destination


def read_weights(folder):
    """Every tensor of a model or adapter folder, by name."""
    files = sorted(folder.glob("*.safetensors"))
    assert files, f"{folder} holds no safetensors file"
    return {name: tensor for file in files for name, tensor in load_file(file).items()}


def ragged_rows(count, seed=0):
    """Rows of 2 to 70 tokens. Two in three have labels, which mask a prompt and one more token."""
    generator = random.Random(seed)
    rows = []
    for index in range(count):
        length = (70, 2)[index] if index < 2 else generator.randint(5, 45)
        ids = [generator.randrange(VOCABULARY) for _ in range(length)]
        if index % 3 == 1:
            rows.append({"input_ids": ids})
            continue
        prompt = generator.randint(1, length // 2)
        labels = [MASKED] * prompt + ids[prompt:]
        labels[generator.randrange(prompt, length)] = MASKED
        rows.append({"input_ids": ids, "labels": labels})
    return rows


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path
