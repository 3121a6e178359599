#include "shoal/models/family.h"

shoal::nn::ModelConfig shoal::models::families::cohere2(nn::Fields& config) {
  config.set_defaults({{"max_position_embeddings", 8192},
                       {"sliding_window", 4096},
                       {"pad_token_id", 0},
                       {"tie_word_embeddings", true}});
  nn::NormSpec norm = layer_norm(config.get("layer_norm_eps", 1e-5F));
  norm.has_bias = false;
  nn::AttentionSpec attention = read_rotary_attention(config, {.interleaved = true});
  attention.qkv_bias = attention.output_bias = config.get("attention_bias", false);
  nn::LayerSpec layer = pre_norm_layer(norm, attention, read_gated_mlp(config));
  share_input_norm(layer);

  const auto slides = [&](int64_t index) {
    return (index + 1) % config.size("sliding_window_pattern", 4) != 0;
  };
  nn::ModelConfig model = read_model(config, norm, layer, {true, slides});
  for (nn::LayerSpec& each : model.layers) {
    nn::AttentionSpec& own = *each.find<nn::AttentionSpec>();
    if (!own.window) own.rope = nullptr;
  }
  model.logit_scale = config.get("logit_scale", 0.0625);
  if (model.logit_scale <= 0) config.refuse("logit_scale", "it must be above 0");
  return model;
}
