#include "shoal/models/family.h"

shoal::nn::ModelConfig shoal::models::families::olmo3(nn::Fields& config) {
  config.set_defaults({{"rms_norm_eps", 1e-5}, {"pad_token_id", 1}, {"sliding_window", 4096}});
  const nn::NormSpec norm = read_rms_norm(config);
  const nn::AttentionSpec attention = read_olmo_attention(config, norm);
  const auto by_default = [](int64_t layer) { return (layer + 1) % 4 != 0; };
  nn::ModelConfig model = read_model(config, norm, output_norm_layer(norm, attention, read_gated_mlp(config)),
                                     {true, by_default});

  const auto full = read_rope(config, attention.head_dim, {.theta = 5e5}, "full_attention");
  const auto sliding = read_rope(config, attention.head_dim, {.theta = 5e5}, "sliding_attention");
  const std::vector<bool> slides = read_layer_types(config, by_default);
  for (size_t i = 0; i < slides.size(); ++i)
    model.layers[i].find<nn::AttentionSpec>()->rope = slides[i] ? sliding : full;
  return model;
}
