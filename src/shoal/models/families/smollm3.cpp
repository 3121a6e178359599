#include "shoal/models/family.h"

shoal::nn::ModelConfig shoal::models::families::smollm3(nn::Fields& config) {
  config.set_defaults({{"num_key_value_heads", 4},
                       {"max_position_embeddings", 32768},
                       {"pad_token_id", 128004},
                       {"tie_word_embeddings", true}});
  // Despite its name, this list has a 1 for each layer that does use RoPE.
  const auto listed = config.find<std::vector<int64_t>>("no_rope_layers");
  if (listed && std::ssize(*listed) < config.size("num_hidden_layers")) {
    config.refuse("no_rope_layers", concat("the model has ", config.size("num_hidden_layers"), " layers"));
  }
  const auto has_rope = [&](int64_t layer) {
    return listed ? (*listed)[layer] != 0 : (layer + 1) % config.size("no_rope_layer_interval", 4) != 0;
  };
  const auto slides = [&](int64_t layer) {
    return config.get("use_sliding_window", false) && !has_rope(layer);
  };

  nn::AttentionSpec attention = read_rotary_attention(config, {.theta = 2e6});
  attention.qkv_bias = attention.output_bias = config.get("attention_bias", false);
  nn::MlpSpec mlp = read_gated_mlp(config);
  mlp.bias = config.get("mlp_bias", false);
  const nn::NormSpec norm = read_rms_norm(config);
  // transformers' masks follow an explicit "layer_types" even without "use_sliding_window".
  nn::ModelConfig model = read_model(config, norm, pre_norm_layer(norm, attention, mlp), {true, slides});
  for (int64_t layer = 0; layer < std::ssize(model.layers); ++layer) {
    if (!has_rope(layer)) model.layers[layer].find<nn::AttentionSpec>()->rope = nullptr;
  }
  return model;
}
