#include "shoal/models/family.h"

shoal::nn::ModelConfig shoal::models::families::ministral3(nn::Fields& config) {
  const Json yarn = {{"rope_type", "yarn"},
                     {"rope_theta", 1e6},
                     {"factor", 16},
                     {"original_max_position_embeddings", 16384},
                     {"mscale", 1},
                     {"mscale_all_dim", 1},
                     {"llama_4_scaling_beta", 0.1}};
  config.set_defaults({{"num_key_value_heads", 8},
                       {"max_position_embeddings", 262144},
                       {"rms_norm_eps", 1e-5},
                       {"pad_token_id", 11},
                       {"rope_parameters", yarn}});
  if (!config.is_null("head_dim")) config.set_defaults({{"head_dim", 128}});
  const nn::AttentionSpec attention = read_rotary_attention(config, {.scales_queries = true});
  const nn::NormSpec norm = read_rms_norm(config);
  return read_model(config, norm, pre_norm_layer(norm, attention, read_gated_mlp(config)), {.enabled = true});
}
