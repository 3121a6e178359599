#include "shoal/models/family.h"

shoal::nn::ModelConfig shoal::models::families::qwen3_moe(nn::Fields& config) {
  config.set_defaults(
      {{"num_key_value_heads", 4}, {"max_position_embeddings", 32768}, {"sliding_window", 4096}});
  const nn::NormSpec norm = read_rms_norm(config);
  nn::AttentionSpec attention = read_rotary_attention(config);
  attention.qkv_bias = attention.output_bias = config.get("attention_bias", false);
  attention.query_norm = norm.named("q_norm");
  attention.key_norm = norm.named("k_norm");
  nn::ModelConfig model = read_model(config, norm, pre_norm_layer(norm, attention, read_gated_mlp(config)),
                                     {.enabled = config.get("use_sliding_window", false)});
  read_experts(config, "moe_intermediate_size",
               {.router = {.renormalize = config.get("norm_topk_prob", false)}}, model,
               qwen_expert_layers(config));
  return model;
}
