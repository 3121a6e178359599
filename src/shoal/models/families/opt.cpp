#include "shoal/models/family.h"

shoal::nn::ModelConfig shoal::models::families::opt(nn::Fields& config) {
  config.rename({{"intermediate_size", "ffn_dim"},
                 {"hidden_act", "activation_function"},
                 {"initializer_range", "init_std"}});
  config.set_defaults({{"hidden_act", "relu"}, {"tie_word_embeddings", true}, {"pad_token_id", 1}});
  if (!config.get("layer_norm_elementwise_affine", true)) {
    config.refuse("layer_norm_elementwise_affine", "norms without weights are not supported");
  }

  nn::AttentionSpec attention = read_attention(config);
  attention.output = "out_proj";
  nn::MlpSpec mlp = read_plain_mlp(config, "fc1", "fc2");
  mlp.prefix = "";
  attention.qkv_bias = attention.output_bias = mlp.bias = config.get("enable_bias", true);
  const nn::NormSpec norm = layer_norm(1e-5F);
  nn::LayerSpec layer = pre_norm_layer(norm, attention, mlp, config.probability("dropout", 0.1));
  layer.mixer().input_norm = norm.named("self_attn_layer_norm");
  layer.feed_forward().input_norm = norm.named("final_layer_norm");
  layer.layer_drop = config.probability("layerdrop", 0);
  const bool post_norm = !config.get("do_layer_norm_before", true);  // As in OPT-350M.
  if (post_norm) {
    for (nn::SublayerSpec& sublayer : layer.sublayers) std::swap(sublayer.input_norm, sublayer.sum_norm);
  }

  nn::ModelConfig model = read_model(config, norm, layer);
  model.names.root = "model.decoder.";
  model.embedding_size = config.size("word_embed_proj_dim", model.hidden_size);
  model.learned_positions = {"embed_positions", 2};
  model.final_norm = norm.named("final_layer_norm");
  if (post_norm || config.get("_remove_final_layer_norm", false)) model.final_norm.reset();
  return model;
}
