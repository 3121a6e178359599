#include <cmath>

#include "shoal/models/family.h"
#include "shoal/nn/latent_attention.h"

namespace shoal::models::families {
namespace {

// YaRN's own factor reaches only the rotated elements. DeepSeek multiplies the whole score by the square of
// this.
double read_mscale(const nn::Fields& rope) {
  const auto type = rope.get("rope_type", rope.get<std::string>("type", "default"));
  const double weight = rope.get("mscale_all_dim", 0.0);
  if (type == "default" || weight == 0) return 1;
  return 1 + 0.1 * weight * std::log(std::max(1.0, rope.get<double>("factor")));
}

nn::LatentAttentionSpec read_latent_attention(const nn::Fields& config) {
  nn::LatentAttentionSpec attention{
      .bias = config.get("attention_bias", false),
      .num_heads = config.size("num_attention_heads"),
      .q_lora_rank =
          config.is_null("q_lora_rank") ? std::nullopt : std::optional(config.size("q_lora_rank", 1536)),
      .kv_lora_rank = config.size("kv_lora_rank", 512),
      .nope_dim = config.size("qk_nope_head_dim", 128),
      .rope_dim = config.size("qk_rope_head_dim", 64),
      .value_dim = config.size("v_head_dim", 128),
      .dropout = config.probability("attention_dropout", 0),
      .norm = {.epsilon = 1e-6F}};  // "rms_norm_eps" does not reach the latents' norms.
  if (config.size("num_key_value_heads", attention.num_heads) != attention.num_heads) {
    config.refuse("num_key_value_heads", "latent attention needs as many as \"num_attention_heads\"");
  }
  if (attention.rope_dim % 2 != 0) config.refuse("qk_rope_head_dim", "RoPE needs an even number");
  const bool interleaved = !config.is_null("rope_interleave") && config.get("rope_interleave", true);
  attention.rope = read_rope(config, attention.rope_dim, {.interleaved = interleaved});
  const double mscale = read_mscale(attention.rope->parameters());
  attention.scale = static_cast<float>(mscale * mscale / std::sqrt(attention.nope_dim + attention.rope_dim));
  return attention;
}

}  // namespace

nn::ModelConfig deepseek_v3(nn::Fields& config) {
  config.set_defaults({{"max_position_embeddings", 4096}, {"num_experts_per_tok", 8}});
  const nn::NormSpec norm = read_rms_norm(config);
  nn::ModelConfig model =
      read_model(config, norm, pre_norm_layer(norm, read_latent_attention(config), read_gated_mlp(config)));
  read_deepseek_experts(config, model);
  model.storage.has_mtp_layers = true;
  return model;
}

}  // namespace shoal::models::families
