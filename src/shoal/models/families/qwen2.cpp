#include "shoal/models/family.h"

shoal::nn::ModelConfig shoal::models::families::qwen2(nn::Fields& config) {
  config.set_defaults(
      {{"num_key_value_heads", 32}, {"max_position_embeddings", 32768}, {"sliding_window", 4096}});
  nn::AttentionSpec attention = read_rotary_attention(config);
  attention.qkv_bias = true;
  const nn::NormSpec norm = read_rms_norm(config);
  const auto slides = [&](int64_t layer) { return layer >= config.get<int64_t>("max_window_layers", 28); };
  return read_model(config, norm, pre_norm_layer(norm, attention, read_gated_mlp(config)),
                    {config.get("use_sliding_window", false), slides});
}
