#include "shoal/models/family.h"

shoal::nn::ModelConfig shoal::models::families::glm4(nn::Fields& config) {
  config.set_defaults({{"num_key_value_heads", 2},
                       {"head_dim", 128},
                       {"max_position_embeddings", 131072},
                       {"rms_norm_eps", 1.5625e-7},
                       {"pad_token_id", 151329}});
  nn::AttentionSpec attention =
      read_rotary_attention(config, {.partial_rotary_factor = 0.5, .interleaved = true});
  attention.qkv_bias = config.get("attention_bias", true);
  nn::MlpSpec mlp = read_gated_mlp(config);
  mlp.names.up = {"gate_up_proj"};
  const nn::NormSpec norm = read_rms_norm(config);
  nn::LayerSpec layer = pre_norm_layer(norm, attention, mlp);
  layer.mixer().output_norm = norm.named("post_self_attn_layernorm");
  layer.feed_forward().output_norm = norm.named("post_mlp_layernorm");
  return read_model(config, norm, layer);
}
