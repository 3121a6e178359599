#include <cmath>

#include "shoal/models/family.h"

shoal::nn::ModelConfig shoal::models::families::gemma2(nn::Fields& config) {
  config.rename({{"hidden_act", "hidden_activation"}});
  config.set_defaults({{"num_key_value_heads", 4},
                       {"head_dim", 256},
                       {"hidden_act", "gelu_pytorch_tanh"},
                       {"max_position_embeddings", 8192},
                       {"sliding_window", 4096},
                       {"pad_token_id", 0},
                       {"tie_word_embeddings", true}});
  if (config.get("use_bidirectional_attention", false)) {
    config.refuse("use_bidirectional_attention", "only causal attention is supported");
  }
  const auto read_softcap = [&](const std::string& key, float fallback) {
    if (config.is_null(key)) return 0.0F;
    const float cap = config.get(key, fallback);
    if (!std::isnormal(cap) || cap < 0)
      config.refuse(key, "it must be a positive number, or null for no cap");
    return cap;
  };

  nn::AttentionSpec attention = read_rotary_attention(config);
  attention.qkv_bias = attention.output_bias = config.get("attention_bias", false);
  attention.scale = static_cast<float>(1 / std::sqrt(config.size("query_pre_attn_scalar", 256)));
  attention.softcap = read_softcap("attn_logit_softcapping", 50);
  const nn::MlpSpec mlp{.intermediate_size = config.size("intermediate_size"),
                        .activation = read_activation(config)};
  nn::NormSpec norm = read_rms_norm(config);
  norm.zero_centered = true;
  nn::LayerSpec layer = pre_norm_layer(norm, attention, mlp);
  layer.mixer().output_norm = norm.named("post_attention_layernorm");
  layer.feed_forward().input_norm = norm.named("pre_feedforward_layernorm");
  layer.feed_forward().output_norm = norm.named("post_feedforward_layernorm");

  nn::ModelConfig model =
      read_model(config, norm, layer, {true, [](int64_t index) { return index % 2 == 0; }});
  model.embedding_scale = std::sqrt(model.hidden_size);
  model.rounds_embedding_scale = true;
  model.logit_softcap = read_softcap("final_logit_softcapping", 30);
  return model;
}
