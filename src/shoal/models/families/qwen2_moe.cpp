#include "shoal/models/family.h"

shoal::nn::ModelConfig shoal::models::families::qwen2_moe(nn::Fields& config) {
  config.set_defaults(
      {{"num_key_value_heads", 16}, {"max_position_embeddings", 32768}, {"sliding_window", 4096}});
  nn::AttentionSpec attention = read_rotary_attention(config);
  attention.qkv_bias = config.get("qkv_bias", true);
  const nn::NormSpec norm = read_rms_norm(config);
  const auto slides = [&](int64_t layer) {
    return layer % 2 == 0 && layer < config.get<int64_t>("max_window_layers", 28);
  };
  nn::ModelConfig model = read_model(config, norm, pre_norm_layer(norm, attention, read_gated_mlp(config)),
                                     {config.get("use_sliding_window", false), slides});
  const nn::MoeSpec::SharedExpert shared{{.prefix = "mlp.shared_expert."}, "mlp.shared_expert_gate"};
  read_experts(config, "moe_intermediate_size",
               {.router = {.renormalize = config.get("norm_topk_prob", false)}, .shared = shared}, model,
               qwen_expert_layers(config));
  return model;
}
