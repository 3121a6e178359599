"""Families with the gated delta rule."""

import torch

from tiny_families import BALANCED, sizes


def linear_attention(key_heads, value_heads, key_dim, value_dim):
    return {
        "linear_num_key_heads": key_heads,
        "linear_num_value_heads": value_heads,
        "linear_key_head_dim": key_dim,
        "linear_value_head_dim": value_dim,
        # A first token's output is its value times q·k. Where that is near 0, a norm with the usual epsilon
        # magnifies rounding errors a thousandfold, in transformers too.
        "rms_norm_eps": 3e-2,
    }


def adjust(model):
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            # With the usual values a state is forgotten within a few tokens, and losing it would not show.
            torch.nn.init.uniform_(parameter, -5.0, -2.5)
        elif any(last in name for last in ("out_proj", "o_proj", "down_proj")):
            parameter.data.mul_(0.3)  # Three layers of gated branches at full strength magnify any rounding.
        elif name.endswith("norm.weight") and "linear_attn" not in name:
            torch.nn.init.normal_(parameter, std=0.3)  # These norms scale by 1 + weight.


ROPE = {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.5}
HYBRID = {
    "head_dim": 12,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "rope_parameters": ROPE | {"mrope_section": [1, 1, 1], "mrope_interleaved": True},
}
EXPERTS = {
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 19,
    "shared_expert_intermediate_size": 27,
}
DENSE = {**sizes(38, 6, 2, 53), **HYBRID, **linear_attention(3, 3, 10, 35)}
# Three ranks outnumber the key heads, so two of them share one.
MIXTURE = {**sizes(36, 3, 1, 0), **HYBRID, **linear_attention(2, 4, 14, 9), **EXPERTS}
del MIXTURE["intermediate_size"]
VISION = {
    "depth": 1,
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_heads": 2,
    "patch_size": 2,
    "num_position_embeddings": 4,
}

FAMILIES = {
    "qwen3_next": {
        "model_type": "qwen3_next",
        **sizes(42, 4, 2, 47),
        **linear_attention(2, 6, 11, 7),
        **EXPERTS,
        **BALANCED,
        "head_dim": 12,
        "rope_parameters": ROPE,
        "num_hidden_layers": 3,
        "full_attention_interval": 3,
        "mlp_only_layers": [1],
        "linear_conv_kernel_dim": 3,
        "attention_bias": True,
        "adjust": adjust,
    },
    "qwen3_5_text": {
        "model_type": "qwen3_5_text",
        **DENSE,
        "tie_word_embeddings": True,
        "adjust": adjust,
    },
    "qwen3_5": {
        "model_type": "qwen3_5",
        "text_config": DENSE,
        "vision_config": VISION | {"out_hidden_size": 38},
        "adjust": adjust,
    },
    "qwen3_5_moe_text": {"model_type": "qwen3_5_moe_text", **MIXTURE, **BALANCED, "adjust": adjust},
    "qwen3_5_moe": {
        "model_type": "qwen3_5_moe",
        "text_config": MIXTURE,
        "vision_config": VISION | {"out_hidden_size": 36},
        "adjust": adjust,
    },
}
