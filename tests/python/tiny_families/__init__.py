"""More small models. tiny_models.py collects the dict `FAMILIES` of every module here.

An entry holds the keys of a config. With a "text_config" it is a multimodal wrapper, and the common sizes and
a test's overrides go there. "rope_parameters": None leaves that key to transformers. The optional "adjust"
is a function that takes the randomized model and changes its tensors before they are saved.
"""


def sizes(hidden, heads, kv_heads, intermediate):
    return {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "intermediate_size": intermediate,
    }


# The coefficient is large, so that a mistake in the auxiliary loss shows.
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.3}
