"""Mixtures of experts with other routers, activations or attention than Mixtral's and Qwen's."""

from tiny_families import BALANCED, sizes

FAMILIES = {
    "glm4_moe": {
        "model_type": "glm4_moe",
        **sizes(42, 6, 2, 59),
        "head_dim": 12,
        "attention_bias": True,
        "use_qk_norm": True,
        "num_hidden_layers": 3,
        "rope_parameters": {"rope_type": "default", "rope_theta": 300.0, "partial_rotary_factor": 0.5},
        "n_routed_experts": 12,
        "n_group": 4,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "routed_scaling_factor": 1.7,
        "moe_intermediate_size": 19,
        "n_shared_experts": 2,
    },
    # The limit is near the standard deviation of the gate and up values, so that both are often clamped.
    "gpt_oss": {
        "model_type": "gpt_oss",
        **sizes(46, 6, 2, 23),
        **BALANCED,
        "head_dim": 14,
        "sliding_window": 9,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 300.0,
            "factor": 4.0,
            "truncate": False,
            "original_max_position_embeddings": 32,
        },
        "num_local_experts": 5,
        "num_experts_per_tok": 3,
        "swiglu_limit": 0.9,
        "swiglu_alpha": 1.4,
    },
    "olmoe": {
        "model_type": "olmoe",
        **sizes(60, 6, 2, 21),
        **BALANCED,
        "clip_qkv": 1.3,
        "num_experts": 7,
        "num_experts_per_tok": 2,
        "eos_token_id": 2,
    },
}
