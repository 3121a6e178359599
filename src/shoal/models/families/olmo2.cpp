#include "shoal/models/family.h"

shoal::nn::ModelConfig shoal::models::families::olmo2(nn::Fields& config) {
  config.set_defaults({{"rms_norm_eps", 1e-5}, {"pad_token_id", 1}});
  const nn::NormSpec norm = read_rms_norm(config);
  nn::AttentionSpec attention = read_olmo_attention(config, norm);
  attention.rope = read_rope(config, attention.head_dim);
  return read_model(config, norm, output_norm_layer(norm, attention, read_gated_mlp(config)));
}
