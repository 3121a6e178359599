"""Models with latent attention."""

from tiny_families import sizes

FAMILIES = {
    "deepseek_v3": {
        "model_type": "deepseek_v3",
        **sizes(44, 5, 5, 53),
        "q_lora_rank": 21,
        "kv_lora_rank": 19,
        "qk_nope_head_dim": 9,
        "qk_rope_head_dim": 6,
        "v_head_dim": 11,
        "attention_bias": True,
        "rms_norm_eps": 1e-2,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 300.0,
            "factor": 4.0,
            "original_max_position_embeddings": 32,
            "mscale": 1.0,
            "mscale_all_dim": 0.7,
        },
        "first_k_dense_replace": 1,
        "n_routed_experts": 9,
        "n_group": 3,
        "topk_group": 2,
        "num_experts_per_tok": 3,
        "n_shared_experts": 2,
        "moe_intermediate_size": 13,
    },
}
