#include "shoal/models/family.h"

shoal::nn::ModelConfig shoal::models::families::phi(nn::Fields& config) {
  config.set_defaults({{"hidden_act", "gelu_new"}});
  const nn::NormSpec norm = layer_norm(config.get("layer_norm_eps", 1e-5F));
  nn::AttentionSpec attention = read_rotary_attention(config, {.partial_rotary_factor = 0.5});
  attention.output = "dense";
  if (config.get("qk_layernorm", false)) {
    attention.query_norm = norm.named("q_layernorm");
    attention.key_norm = norm.named("k_layernorm");
  }
  nn::MlpSpec mlp = read_plain_mlp(config, "fc1", "fc2");
  attention.qkv_bias = attention.output_bias = mlp.bias = true;
  nn::LayerSpec layer = pre_norm_layer(norm, attention, mlp, config.probability("resid_pdrop", 0));
  share_input_norm(layer);

  nn::ModelConfig model = read_model(config, norm, layer);
  model.embedding_dropout = config.probability("embd_pdrop", 0);
  model.final_norm = norm.named("final_layernorm");
  model.head_bias = true;
  return model;
}
