#include "shoal/models/family.h"

// Attention has sinks, and a window in every second layer. The experts have biases and a clamped activation.
shoal::nn::ModelConfig shoal::models::families::gpt_oss(nn::Fields& config) {
  const Json yarn = {
      {"rope_type", "yarn"}, {"factor", 32}, {"truncate", false}, {"original_max_position_embeddings", 4096}};
  config.set_defaults({{"num_key_value_heads", 8},
                       {"max_position_embeddings", 131072},
                       {"rms_norm_eps", 1e-5},
                       {"rope_parameters", yarn},
                       {"sliding_window", 128},
                       {"num_experts_per_tok", 4}});
  if (!config.is_null("head_dim")) config.set_defaults({{"head_dim", 64}});
  nn::AttentionSpec attention = read_rotary_attention(config, {.theta = 150000});
  attention.qkv_bias = attention.output_bias = config.get("attention_bias", true);
  attention.sinks = "sinks";
  const nn::NormSpec norm = read_rms_norm(config);
  const auto slides = [](int64_t layer) { return layer % 2 == 0; };
  nn::ModelConfig model =
      read_model(config, norm, pre_norm_layer(norm, attention, nn::MlpSpec()), {true, slides});

  const ops::Glu activation(config.get("swiglu_limit", 7.0F), config.get("swiglu_alpha", 1.702F));
  if (!activation.is_clamped()) config.refuse("swiglu_limit", "it must be above 0");
  read_experts(config, "intermediate_size",
               {.names = {"mlp.router", "mlp.experts.", {{"gate_up_proj"}, "down_proj"}, true},
                .experts = {.activation = activation, .bias = true, .transposed = true, .interleaved = true},
                .router = {.bias = true}},
               model);
  require(model.find<nn::MoeSpec>() != nullptr, config.source(),
          ": \"num_local_experts\" must be at least 1");
  return model;
}
