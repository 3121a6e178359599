"""Small random models and data. No size is a multiple of a vector width, so every loop has a remainder."""

import copy
import functools
import importlib
import json
import pkgutil
import random
import shutil
import tempfile
from pathlib import Path

import peft
import tiny_families
import torch
import transformers
from safetensors.torch import load_file
from tiny_families import BALANCED, sizes

VOCABULARY = 97
MASKED = -100

LLAMA_LIKE = {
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

GRANITE_SCALES = {
    "embedding_multiplier": 1.7,
    "attention_multiplier": 0.45,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.3,
}
MIXTURES = {
    "qwen2_moe": {
        "model_type": "qwen2_moe",
        **sizes(44, 4, 4, 53),
        "head_dim": 10,
        **BALANCED,
        "num_hidden_layers": 3,
        "mlp_only_layers": [1],
        "num_experts": 7,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 19,
        "shared_expert_intermediate_size": 35,
        "use_sliding_window": True,
        "sliding_window": 9,
    },
    "qwen3_moe": {
        "model_type": "qwen3_moe",
        **sizes(38, 4, 2, 61),
        "head_dim": 14,
        "decoder_sparse_step": 2,
        "num_experts": 5,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 21,
        "norm_topk_prob": True,
    },
    "mixtral": {
        "model_type": "mixtral",
        **sizes(36, 6, 2, 23),
        **BALANCED,
        "num_local_experts": 5,
        "sliding_window": 20,
    },
    "granitemoe": {
        "model_type": "granitemoe",
        **sizes(36, 6, 3, 27),
        **BALANCED,
        **GRANITE_SCALES,
        "num_local_experts": 6,
        "num_experts_per_tok": 4,
        "tie_word_embeddings": True,
        "pad_token_id": 0,
    },
}
FALCON = {"model_type": "falcon", "hidden_size": 60, "num_attention_heads": 6}
OPT = {"model_type": "opt", "hidden_size": 45, "num_attention_heads": 5, "ffn_dim": 67, "dropout": 0.0}
OTHER_DENSE = {
    "granite": {"model_type": "granite", **sizes(60, 6, 2, 47), **GRANITE_SCALES, "mlp_bias": True},
    "phi3": {
        "model_type": "phi3",
        **sizes(52, 4, 2, 43),
        "sliding_window": 18,
        "pad_token_id": 3,
        "eos_token_id": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.8},
    },
    "phi": {"model_type": "phi", **sizes(60, 5, 5, 77), "qk_layernorm": True},
    "gpt2": {
        "model_type": "gpt2",
        "hidden_size": 44,
        "num_attention_heads": 4,
        "scale_attn_by_inverse_layer_idx": True,
        **dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0),
        "bos_token_id": 2,
        "eos_token_id": 2,
        "pad_token_id": 2,
    },
    "ministral": {
        "model_type": "ministral",
        **sizes(42, 3, 1, 59),
        "head_dim": 14,
        "sliding_window": 6,
        "num_hidden_layers": 2,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    # The caps are near the scores' and the logits' standard deviations, so that they matter.
    "gemma2": {
        "model_type": "gemma2",
        **sizes(54, 6, 3, 67),
        "head_dim": 14,
        "query_pre_attn_scalar": 23,
        "attn_logit_softcapping": 2.3,
        "final_logit_softcapping": 3.7,
        "sliding_window": 9,
    },
    "smollm3": {
        "model_type": "smollm3",
        **sizes(60, 6, 3, 79),
        "num_hidden_layers": 3,
        "no_rope_layer_interval": 2,
        "use_sliding_window": True,
        "sliding_window": 7,
        "pad_token_id": 5,
        "bos_token_id": 2,
        "eos_token_id": 2,
    },
    "starcoder2": {
        "model_type": "starcoder2",
        **sizes(60, 6, 2, 73),
        "sliding_window": 11,
        "bos_token_id": 2,
        "eos_token_id": 2,
    },
    "opt": OPT,
    "opt_norm_after": {**OPT, "do_layer_norm_before": False, "word_embed_proj_dim": 29},
    "falcon": FALCON,
    "falcon_grouped": {**FALCON, "new_decoder_architecture": True, "num_kv_heads": 3},
    "falcon_alibi": {**FALCON, "alibi": True, "multi_query": False, "parallel_attn": False, "bias": True},
}
COLLECTED = {
    name: entry
    for module in pkgutil.iter_modules(tiny_families.__path__, "tiny_families.")
    for name, entry in importlib.import_module(module.name).FAMILIES.items()
}
FAMILIES = LLAMA_LIKE | MIXTURES | OTHER_DENSE | COLLECTED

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


def tiny_config(family, **overrides):
    """The config of one of FAMILIES; `overrides` are keys of its decoder."""
    keys = copy.deepcopy({key: value for key, value in FAMILIES[family].items() if key != "adjust"})
    decoder = {
        "vocab_size": VOCABULARY,
        "num_hidden_layers": 2,
        "max_position_embeddings": 128,
        "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
    }
    decoder |= keys.get("text_config", keys) | overrides
    if decoder["rope_parameters"] is None or keys["model_type"] in ("gpt2", "opt"):
        del decoder["rope_parameters"]
    wrapper = keys | {"text_config": decoder}
    return transformers.AutoConfig.for_model(**wrapper if "text_config" in keys else decoder)


def model_class(config):
    """The class that holds a whole checkpoint, with any towers beside its language model."""
    is_wrapped = "text_config" in config.sub_configs
    return transformers.AutoModelForImageTextToText if is_wrapped else transformers.AutoModelForCausalLM


def open_model(folder, **options):
    """A model, or the base of the adapter in `folder` with that adapter."""
    if not (Path(folder) / "config.json").exists():
        return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    return model_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(folder, **options)


def stored_buffers(model):
    """The buffers that the model's files hold, by name."""
    stored = model.state_dict().keys()
    return {name: buffer for name, buffer in model.named_buffers() if name in stored}


@_built_once
def tiny_model(folder, family, dtype=torch.float32, max_shard_size="1GB", **overrides):
    config = tiny_config(family, **overrides)
    model = model_class(config).from_config(config)
    # transformers starts with unit norms, zero biases and uniform attention, which would hide mistakes.
    for name, tensor in (dict(model.named_parameters()) | stored_buffers(model)).items():
        if not tensor.is_floating_point():
            continue
        if tensor.ndim > 1:
            torch.nn.init.normal_(tensor, std=tensor.shape[-1] ** -0.5)
        else:
            torch.nn.init.normal_(tensor, mean=0.0 if name.endswith("bias") else 1.0, std=0.3)
    if "adjust" in FAMILIES[family]:
        with torch.no_grad():
            FAMILIES[family]["adjust"](model)
    model.to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)


@_built_once
def tiny_adapter(folder, model, vocabulary=None, **options):
    """A PEFT adapter with both factors non-zero, for the folder `model` resized to any `vocabulary`."""
    settings = {"r": 5, "lora_alpha": 7, "target_modules": "all-linear", "init_lora_weights": False}
    config = peft.LoraConfig(task_type="CAUSAL_LM", **settings | options)
    base = open_model(model)
    if vocabulary:
        base.resize_token_embeddings(vocabulary, mean_resizing=False)
    adapted = peft.get_peft_model(base, config)
    with torch.no_grad():
        for name, parameter in adapted.named_parameters():
            # These start as the base model's own values, which would hide reading those instead.
            if parameter.requires_grad and not any(part in name for part in ("lora_A", "lora_B")):
                parameter.mul_(0.8 + 0.1 * torch.rand_like(parameter))
    adapted.save_pretrained(folder, save_embedding_layers=vocabulary is not None)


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
