"""Dense families that differ from Llama in their norms, their wiring or their RoPE."""

from tiny_families import sizes

TOKENS = {"pad_token_id": 3, "bos_token_id": 2, "eos_token_id": 2}
# The original length is shorter than the tests' sequences.
YARN = {"rope_type": "yarn", "rope_theta": 300.0, "factor": 8.0, "original_max_position_embeddings": 16}

FAMILIES = {
    "glm4": {"model_type": "glm4", **sizes(38, 4, 2, 43), "head_dim": 44, **TOKENS},
    "ministral3": {
        "model_type": "ministral3",
        **sizes(42, 3, 1, 59),
        "head_dim": 14,
        "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 0.7, "llama_4_scaling_beta": 0.4},
    },
    # On three ranks, two hold copies of one KV head.
    "olmo2": {"model_type": "olmo2", **sizes(56, 4, 2, 47), "attention_bias": True, **TOKENS},
    "olmo3": {
        "model_type": "olmo3",
        **sizes(50, 5, 5, 37),
        "sliding_window": 6,
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 70.0},
            "full_attention": YARN,
        },
        **TOKENS,
    },
    "gpt_neox": {
        "model_type": "gpt_neox",
        "hidden_size": 72,
        "num_attention_heads": 3,
        "intermediate_size": 61,
    },
    "cohere2": {
        "model_type": "cohere2",
        **sizes(60, 6, 2, 53),
        "sliding_window": 9,
        "sliding_window_pattern": 2,
        "logit_scale": 0.7,
        **TOKENS,
    },
}
