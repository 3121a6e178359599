#include "shoal/models/family.h"

shoal::nn::ModelConfig shoal::models::families::llama(nn::Fields& config) {
  nn::AttentionSpec attention = read_rotary_attention(config);
  attention.qkv_bias = attention.output_bias = config.get("attention_bias", false);
  nn::MlpSpec mlp = read_gated_mlp(config);
  mlp.bias = config.get("mlp_bias", false);
  const nn::NormSpec norm = read_rms_norm(config);
  return read_model(config, norm, pre_norm_layer(norm, attention, mlp));
}
