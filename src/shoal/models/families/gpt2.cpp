#include "shoal/models/family.h"

shoal::nn::ModelConfig shoal::models::families::gpt2(nn::Fields& config) {
  // transformers lets the usual names override GPT-2's own.
  for (const auto& [usual, own] : {std::pair{"hidden_size", "n_embd"},
                                   {"num_attention_heads", "n_head"},
                                   {"num_hidden_layers", "n_layer"},
                                   {"max_position_embeddings", "n_positions"}}) {
    if (config.has(usual) && config.has(own) && config.size(usual) != config.size(own)) {
      config.refuse(usual, concat("\"", own, "\" is ", config.size(own), "; remove one of them"));
    }
    config.rename({{usual, own}});
  }
  config.rename({{"intermediate_size", "n_inner"},
                 {"hidden_act", "activation_function"},
                 {"attention_dropout", "attn_pdrop"}});
  config.set_defaults({{"max_position_embeddings", 1024},
                       {"hidden_act", "gelu_new"},
                       {"attention_dropout", 0.1},
                       {"tie_word_embeddings", true}});
  if (config.get("add_cross_attention", false)) {
    config.refuse("add_cross_attention", "only decoders are supported");
  }

  nn::AttentionSpec attention = read_attention(config);
  attention.prefix = "attn.";
  attention.qkv = {"c_attn"};
  attention.output = "c_proj";
  if (!config.get("scale_attn_weights", true)) attention.scale = 1;
  nn::MlpSpec mlp = read_plain_mlp(config, "c_fc", "c_proj");
  attention.qkv_bias = attention.output_bias = mlp.bias = true;
  attention.transposed = mlp.transposed = true;
  const nn::NormSpec norm = layer_norm(config.get("layer_norm_epsilon", 1e-5F));
  nn::LayerSpec layer = pre_norm_layer(norm, attention, mlp, config.probability("resid_pdrop", 0.1));
  layer.mixer().input_norm = norm.named("ln_1");
  layer.feed_forward().input_norm = norm.named("ln_2");

  nn::ModelConfig model = read_model(config, norm, layer);
  model.names = {.root = "transformer.", .embedding = "wte", .layers = "h"};
  model.padding_id.reset();  // The padding token's embedding is trained like any other.
  model.embedding_dropout = config.probability("embd_pdrop", 0.1);
  model.learned_positions = {"wpe"};
  model.final_norm = norm.named("ln_f");
  if (config.get("scale_attn_by_inverse_layer_idx", false)) {
    for (size_t i = 0; i < model.layers.size(); ++i) {
      model.layers[i].find<nn::AttentionSpec>()->scale /= static_cast<float>(i + 1);
    }
  }
  return model;
}
