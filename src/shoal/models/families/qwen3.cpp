#include "shoal/models/family.h"

shoal::nn::ModelConfig shoal::models::families::qwen3(nn::Fields& config) {
  config.set_defaults({{"num_key_value_heads", 32},
                       {"head_dim", 128},
                       {"max_position_embeddings", 32768},
                       {"sliding_window", 4096}});
  const nn::NormSpec norm = read_rms_norm(config);
  nn::AttentionSpec attention = read_rotary_attention(config);
  attention.qkv_bias = attention.output_bias = config.get("attention_bias", false);
  attention.query_norm = norm.named("q_norm");
  attention.key_norm = norm.named("k_norm");
  const auto slides = [&](int64_t layer) { return layer >= config.get<int64_t>("max_window_layers", 28); };
  return read_model(config, norm, pre_norm_layer(norm, attention, read_gated_mlp(config)),
                    {config.get("use_sliding_window", false), slides});
}
