#include "shoal/models/family.h"

// GLM-4.5 and its successors: Llama's layers with partial RoPE, and DeepSeek-V3's experts.
shoal::nn::ModelConfig shoal::models::families::glm4_moe(nn::Fields& config) {
  config.set_defaults({{"num_key_value_heads", 8},
                       {"max_position_embeddings", 131072},
                       {"rms_norm_eps", 1e-5},
                       {"n_group", 1},
                       {"topk_group", 1},
                       {"routed_scaling_factor", 1.0},
                       {"first_k_dense_replace", 1}});
  const nn::NormSpec norm = read_rms_norm(config);
  nn::AttentionSpec attention = read_rotary_attention(config, {.partial_rotary_factor = 0.5});
  attention.qkv_bias = config.get("attention_bias", false);
  if (config.get("use_qk_norm", false)) {
    attention.query_norm = norm.named("q_norm");
    attention.key_norm = norm.named("k_norm");
  }
  nn::ModelConfig model = read_model(config, norm, pre_norm_layer(norm, attention, read_gated_mlp(config)));
  read_deepseek_experts(config, model);
  model.storage.has_mtp_layers = true;
  return model;
}
