"""Mixtures of experts with other routers, activations or attention than Mixtral's and Qwen's."""

from tiny_families import sizes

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
}
