"""Gemma 3 and 4, alone and inside their multimodal wrappers."""

from tiny_families import sizes

SLIDING, FULL = "sliding_attention", "full_attention"
TOWER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}

# transformers ignores the cap on scores in this family, and the cap on logits in its wrapper.
GEMMA3 = {
    "model_type": "gemma3_text",
    **sizes(54, 6, 2, 67),
    "num_hidden_layers": 3,
    "layer_types": [SLIDING, FULL, SLIDING],
    "head_dim": 14,
    "query_pre_attn_scalar": 97,
    "attn_logit_softcapping": 2.3,
    "final_logit_softcapping": 3.7,
    "sliding_window": 9,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 70.0},
        FULL: {"rope_type": "linear", "rope_theta": 900.0, "factor": 2.5},
    },
}

GEMMA4 = {
    "model_type": "gemma4_text",
    **sizes(46, 6, 2, 53),
    "head_dim": 10,
    "global_head_dim": 22,
    "sliding_window": 9,
    "rms_norm_eps": 1e-3,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 70.0},
        FULL: {"rope_type": "proportional", "rope_theta": 900.0, "partial_rotary_factor": 0.4},
    },
}


def soften(model):
    """With norms near 1, unscaled scores and three branches a layer would magnify every rounding error."""
    for name, parameter in model.named_parameters():
        if name.endswith("q_norm.weight") or ".post_" in name:
            parameter.mul_(0.3)


def shrink_logits(model):
    """Without a cap, Gemma 3's logits and their rounding errors would be several times other models'."""
    model.get_decoder().norm.weight.add_(1).mul_(0.3).sub_(1)


FAMILIES = {
    "gemma3_text": GEMMA3,
    "gemma3": {
        "model_type": "gemma3",
        "text_config": GEMMA3,
        "vision_config": {**TOWER, "intermediate_size": 24, "image_size": 8, "patch_size": 4},
        "mm_tokens_per_image": 4,
        "adjust": shrink_logits,
    },
    # Like E2B. Layer 0 keeps its keys to itself, two layers read those of layer 1, and one those of layer 2.
    "gemma4_text": {
        **GEMMA4,
        "num_hidden_layers": 6,
        "layer_types": [SLIDING, SLIDING, FULL, SLIDING, SLIDING, FULL],
        "num_kv_shared_layers": 3,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 11,
        "vocab_size_per_layer_input": 101,
        "adjust": soften,
    },
    # Like 26B-A4B: experts, and full layers whose values are their keys.
    "gemma4": {
        "model_type": "gemma4",
        "text_config": {
            **GEMMA4,
            "layer_types": [SLIDING, FULL],
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "hidden_size_per_layer_input": 0,
            "enable_moe_block": True,
            "num_experts": 5,
            "top_k_experts": 2,
            "moe_intermediate_size": 19,
            "final_logit_softcapping": 3.7,
        },
        "vision_config": {
            **TOWER,
            "intermediate_size": 24,
            "num_key_value_heads": 2,
            "head_dim": 8,
            "patch_size": 4,
            "position_embedding_size": 6,
            "use_clipped_linears": True,
        },
        "audio_config": {**TOWER, "subsampling_conv_channels": [8, 4], "output_proj_dims": 12},
        "adjust": soften,
    },
}
