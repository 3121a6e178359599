"""python -m bench.parity.qwen_moe FOLDER [LAYERS]: writes a random Qwen1.5-MoE-A2.7B.

The widths, vocabulary, experts and tensor names are the real model's. With the default of 2 layers it takes
3.5 GB, and with all 24, 28.6 GB. Layers after the second repeat the first two, which is quicker to write.
"""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel
from transformers import Qwen2Tokenizer

LAYERS, HIDDEN, VOCABULARY, EXPERTS = 2, 2048, 151_936, 60
EXPERT_WIDTH, SHARED_WIDTH = 1408, 5632
CONFIG = {
    "architectures": ["Qwen2MoeForCausalLM"],
    "model_type": "qwen2_moe",
    "torch_dtype": "bfloat16",
    "vocab_size": VOCABULARY,
    "hidden_size": HIDDEN,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "num_experts": EXPERTS,
    "num_experts_per_tok": 4,
    "norm_topk_prob": False,
    "moe_intermediate_size": EXPERT_WIDTH,
    "shared_expert_intermediate_size": SHARED_WIDTH,
    "intermediate_size": SHARED_WIDTH,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
}

Named = Iterator[tuple[str, torch.Tensor]]


def normal(*shape: int, mean: float = 0.0, std: float) -> torch.Tensor:
    return torch.empty(shape).normal_(mean, std).bfloat16()


def matrix(outputs: int, inputs: int, gain: float = 1.0) -> torch.Tensor:
    """It multiplies a vector's size by `gain`, so that no layer vanishes beside the residual."""
    return normal(outputs, inputs, std=gain * inputs**-0.5)


def norm() -> torch.Tensor:
    return normal(HIDDEN, mean=1.0, std=0.2)


def mlp(prefix: str, width: int, gain: float) -> Named:
    yield f"{prefix}.gate_proj.weight", matrix(width, HIDDEN)
    yield f"{prefix}.up_proj.weight", matrix(width, HIDDEN)
    yield f"{prefix}.down_proj.weight", matrix(HIDDEN, width, gain)


def layer(prefix: str) -> Named:
    yield f"{prefix}.input_layernorm.weight", norm()
    yield f"{prefix}.post_attention_layernorm.weight", norm()
    for part in "qkv":  # Sharp attention: an even one would repeat the context's mean at every token.
        yield f"{prefix}.self_attn.{part}_proj.weight", matrix(HIDDEN, HIDDEN, 1.0 if part == "v" else 1.5)
        yield f"{prefix}.self_attn.{part}_proj.bias", normal(HIDDEN, std=0.1)
    yield f"{prefix}.self_attn.o_proj.weight", matrix(HIDDEN, HIDDEN)
    yield f"{prefix}.mlp.gate.weight", matrix(EXPERTS, HIDDEN, 2.0)
    for expert in range(EXPERTS):  # Their routing weights sum to well below 1.
        yield from mlp(f"{prefix}.mlp.experts.{expert}", EXPERT_WIDTH, 3.0)
    yield from mlp(f"{prefix}.mlp.shared_expert", SHARED_WIDTH, 2.0)
    yield f"{prefix}.mlp.shared_expert_gate.weight", matrix(1, HIDDEN)


def tensors() -> Named:
    yield "model.embed_tokens.weight", normal(VOCABULARY, HIDDEN, std=1.0)
    for index in range(LAYERS):
        yield from layer(f"model.layers.{index}")
    yield "model.norm.weight", norm()
    yield "lm_head.weight", matrix(VOCABULARY, HIDDEN, 3.0)


def write_tokenizer(folder: Path, size: int = VOCABULARY) -> None:
    """Qwen2's rules with a stand-in vocabulary: the bytes, and then each token's number after a space."""
    words = sorted(ByteLevel.alphabet())
    words += [f"Ġ{token}" for token in range(len(words), size - 1)] + ["<|endoftext|>"]
    Qwen2Tokenizer(vocab={word: token for token, word in enumerate(words)}, merges=[]).save_pretrained(folder)


def shards(layers: int) -> Iterator[dict[str, torch.Tensor]]:
    drawn = dict(tensors())
    yield drawn
    for index in range(LAYERS, layers):
        old, new = f"model.layers.{index % LAYERS}.", f"model.layers.{index}."
        yield {name.replace(old, new): tensor for name, tensor in drawn.items() if name.startswith(old)}


def write(folder: Path, layers: int = LAYERS) -> None:
    folder.mkdir(parents=True)
    torch.manual_seed(0)
    places: dict[str, str] = {}
    for number, shard in enumerate(shards(layers), 1):
        file = f"model-{number:05}-of-{layers - LAYERS + 1:05}.safetensors"
        save_file(shard, folder / file, metadata={"format": "pt"})
        places |= dict.fromkeys(shard, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    (folder / "config.json").write_text(json.dumps(CONFIG | {"num_hidden_layers": layers}, indent=2))
    write_tokenizer(folder)


if __name__ == "__main__":
    count = sys.argv[2] if len(sys.argv) == 3 else str(LAYERS)
    if (
        len(sys.argv) not in (2, 3)
        or Path(sys.argv[1]).exists()
        or not count.isdigit()
        or int(count) < LAYERS
    ):
        sys.exit("usage: python -m bench.parity.qwen_moe NEW_FOLDER [LAYERS], with at least 2 layers")
    write(Path(sys.argv[1]), int(count))
