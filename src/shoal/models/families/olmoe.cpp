#include "shoal/models/family.h"

// Llama's layers with OLMo's norms of all queries and of all keys, and experts in every layer.
shoal::nn::ModelConfig shoal::models::families::olmoe(nn::Fields& config) {
  config.set_defaults({{"max_position_embeddings", 4096},
                       {"rms_norm_eps", 1e-5},
                       {"pad_token_id", 1},
                       {"num_experts_per_tok", 8},
                       {"router_aux_loss_coef", 0.01}});
  const nn::NormSpec norm = read_rms_norm(config);
  nn::AttentionSpec attention = read_olmo_attention(config, norm);
  attention.rope = read_rope(config, attention.head_dim);
  attention.clip_qkv = config.get("clip_qkv", 0.0F);
  if (config.has("clip_qkv") && attention.clip_qkv <= 0)
    config.refuse("clip_qkv", "it must be above 0, or null");
  nn::ModelConfig model = read_model(config, norm, pre_norm_layer(norm, attention, read_gated_mlp(config)));
  read_experts(config, "intermediate_size", {.router = {.renormalize = config.get("norm_topk_prob", false)}},
               model);
  return model;
}
