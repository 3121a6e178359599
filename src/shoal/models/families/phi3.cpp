#include "shoal/models/family.h"

shoal::nn::ModelConfig shoal::models::families::phi3(nn::Fields& config) {
  config.set_defaults({{"max_position_embeddings", 4096}, {"rms_norm_eps", 1e-5}, {"pad_token_id", 32000}});
  nn::AttentionSpec attention =
      read_rotary_attention(config, {.partial_rotary_factor = 1, .old_longrope_names = true});
  attention.qkv = {"qkv_proj"};
  nn::MlpSpec mlp = read_gated_mlp(config);
  mlp.names.up = {"gate_up_proj"};
  const nn::NormSpec norm = read_rms_norm(config);
  // transformers never applies this family's "embd_pdrop".
  return read_model(config, norm, pre_norm_layer(norm, attention, mlp, config.probability("resid_pdrop", 0)),
                    {.enabled = true});
}
