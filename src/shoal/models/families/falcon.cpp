#include "shoal/models/family.h"

shoal::nn::ModelConfig shoal::models::families::falcon(nn::Fields& config) {
  const bool grouped = config.get("new_decoder_architecture", false);
  if (grouped) config.rename({{"num_key_value_heads", "num_kv_heads"}});
  config.rename({{"intermediate_size", "ffn_hidden_size"}, {"hidden_act", "activation"}});
  config.set_defaults({{"hidden_act", "gelu"}, {"tie_word_embeddings", true}});

  const bool alibi = config.get("alibi", false);
  nn::AttentionSpec attention = alibi ? read_attention(config) : read_rotary_attention(config);
  attention.alibi = alibi;
  attention.prefix = "self_attention.";
  attention.qkv = {"query_key_value"};
  attention.output = "dense";
  attention.interleaved_qkv = true;
  if (!grouped) attention.num_kv_heads = config.get("multi_query", true) ? 1 : attention.num_heads;
  nn::MlpSpec mlp = read_plain_mlp(config, "dense_h_to_4h", "dense_4h_to_h");
  attention.qkv_bias = attention.output_bias = mlp.bias = config.get("bias", false);

  const nn::NormSpec norm = layer_norm(config.get("layer_norm_epsilon", 1e-5F));
  nn::LayerSpec layer = pre_norm_layer(norm, attention, mlp, config.probability("hidden_dropout", 0));
  if (config.get("parallel_attn", true)) {
    layer.feed_forward().dropout = layer.mixer().dropout;  // transformers applies one mask to their sum.
    if (grouped && config.size("num_ln_in_parallel_attn", 2) == 2) {
      layer.mixer().input_norm = norm.named("ln_attn");
      layer.feed_forward().input_norm = norm.named("ln_mlp");
      layer.feed_forward().input = nn::SublayerSpec::Input::LayerInput;
    } else {
      share_input_norm(layer);
    }
  } else {
    if (grouped) config.refuse("parallel_attn", "\"new_decoder_architecture\" needs it");
    layer.mixer().dropout.rate = attention.dropout;
  }

  nn::ModelConfig model = read_model(config, norm, layer);
  model.names = {.root = "transformer.", .embedding = "word_embeddings", .layers = "h"};
  model.padding_id.reset();  // The padding token's embedding is trained like any other.
  model.final_norm = norm.named("ln_f");
  return model;
}
