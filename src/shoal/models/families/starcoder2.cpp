#include "shoal/models/family.h"

shoal::nn::ModelConfig shoal::models::families::starcoder2(nn::Fields& config) {
  config.set_defaults({{"num_key_value_heads", 2},
                       {"max_position_embeddings", 4096},
                       {"hidden_act", "gelu_pytorch_tanh"},
                       {"tie_word_embeddings", true}});
  nn::AttentionSpec attention = read_rotary_attention(config);
  nn::MlpSpec mlp = read_plain_mlp(config, "c_fc", "c_proj");
  attention.qkv_bias = attention.output_bias = mlp.bias = config.get("use_bias", true);
  const nn::NormSpec norm = layer_norm(config.get("norm_epsilon", 1e-5F));
  const nn::LayerSpec layer = pre_norm_layer(norm, attention, mlp, config.probability("residual_dropout", 0));
  nn::ModelConfig model = read_model(config, norm, layer, {.enabled = true});
  model.embedding_dropout = config.probability("embedding_dropout", 0);
  return model;
}
