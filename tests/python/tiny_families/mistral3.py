from tiny_families import sizes

FAMILIES = {
    "mistral3": {
        "model_type": "mistral3",
        "tie_word_embeddings": False,
        "text_config": {"model_type": "mistral", **sizes(42, 3, 1, 59), "sliding_window": None},
        "vision_config": {
            "model_type": "pixtral",
            "hidden_size": 8,
            "intermediate_size": 11,
            "num_hidden_layers": 1,
            "num_attention_heads": 2,
            "head_dim": 4,
            "image_size": 8,
            "patch_size": 2,
        },
    }
}
