#include "shoal/models/family.h"

shoal::nn::ModelConfig shoal::models::families::mistral(nn::Fields& config) {
  config.set_defaults(
      {{"num_key_value_heads", 8}, {"max_position_embeddings", 131072}, {"sliding_window", 4096}});
  const nn::NormSpec norm = read_rms_norm(config);
  return read_model(config, norm, pre_norm_layer(norm, read_rotary_attention(config), read_gated_mlp(config)),
                    {.enabled = true, .by_default = [](int64_t /*layer*/) { return true; }});
}
