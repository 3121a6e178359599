#include "shoal/models/family_gemma.h"

// transformers never applies this family's "attn_logit_softcapping".
shoal::nn::ModelConfig shoal::models::families::gemma3_text(nn::Fields& config) {
  config.set_defaults({{"vocab_size", 262208}});
  set_gemma_defaults(config);
  const nn::NormSpec norm = read_zero_centered_norm(config);
  nn::AttentionSpec attention = read_gemma_attention(config);
  attention.query_norm = norm.named("q_norm");
  attention.key_norm = norm.named("k_norm");
  attention.rope = read_rope(config, attention.head_dim, {.theta = 1e6}, "full_attention");
  const auto sliding_rope = read_rope(
      config, attention.head_dim, {.theta = config.get("rope_local_base_freq", 1e4)}, "sliding_attention");

  const auto slides = [&](int64_t layer) {
    return (layer + 1) % config.size("sliding_window_pattern", 6) != 0;
  };
  nn::ModelConfig model = read_gemma_model(config, norm, attention, {true, slides});
  const std::vector<bool> sliding = read_layer_types(config, slides);
  for (size_t layer = 0; layer < sliding.size(); ++layer) {
    if (sliding[layer]) model.layers[layer].find<nn::AttentionSpec>()->rope = sliding_rope;
  }
  return model;
}
