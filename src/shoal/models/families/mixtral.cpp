#include "shoal/models/family.h"

shoal::nn::ModelConfig shoal::models::families::mixtral(nn::Fields& config) {
  config.set_defaults(
      {{"num_key_value_heads", 8}, {"max_position_embeddings", 131072}, {"rms_norm_eps", 1e-5}});
  const nn::AttentionSpec attention = read_rotary_attention(config, {.theta = 1e6});
  const nn::NormSpec norm = read_rms_norm(config);
  nn::ModelConfig model =
      read_model(config, norm, pre_norm_layer(norm, attention, read_gated_mlp(config)), {.enabled = true});
  // If this threw within the braces below, GCC 12 would destroy the names twice.
  const double jitter = config.probability("router_jitter_noise", 0);
  read_experts(config, "intermediate_size",
               {.names = {"block_sparse_moe.gate", "block_sparse_moe.experts.", {{"w1", "w3"}, "w2"}},
                .router_jitter = jitter},
               model);
  return model;
}
