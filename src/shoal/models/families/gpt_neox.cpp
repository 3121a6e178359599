#include "shoal/models/family.h"

shoal::nn::ModelConfig shoal::models::families::gpt_neox(nn::Fields& config) {
  config.rename({{"rope_theta", "rotary_emb_base"}, {"partial_rotary_factor", "rotary_pct"}});
  config.set_defaults({{"hidden_act", "gelu"}, {"intermediate_size", 24576}});
  nn::AttentionSpec attention = read_rotary_attention(config, {.partial_rotary_factor = 0.25});
  attention.num_kv_heads = attention.num_heads;
  attention.prefix = "attention.";
  attention.qkv = {"query_key_value"};
  attention.output = "dense";
  attention.interleaved_qkv = true;
  attention.qkv_bias = attention.output_bias = config.get("attention_bias", true);
  nn::MlpSpec mlp = read_plain_mlp(config, "dense_h_to_4h", "dense_4h_to_h");
  mlp.bias = true;

  const nn::NormSpec norm = layer_norm(config.get("layer_norm_eps", 1e-5F));
  const double dropout = config.probability("hidden_dropout", 0);
  nn::LayerSpec layer = pre_norm_layer(norm, attention, mlp, dropout);
  if (config.get("use_parallel_residual", true))
    layer.feed_forward().input = nn::SublayerSpec::Input::LayerInput;

  nn::ModelConfig model = read_model(config, norm, layer);
  model.names = {.root = "gpt_neox.", .embedding = "embed_in"};
  model.padding_id.reset();  // The padding token's embedding is trained like any other.
  model.storage.head = "embed_out";
  model.embedding_dropout = dropout;
  model.final_norm = norm.named("final_layer_norm");
  model.needs_fp32_cache = true;  // Pythia's attention scores exceed 100,000.
  return model;
}
