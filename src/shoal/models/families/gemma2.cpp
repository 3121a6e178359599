#include "shoal/models/family_gemma.h"

shoal::nn::ModelConfig shoal::models::families::gemma2(nn::Fields& config) {
  config.set_defaults(
      {{"max_position_embeddings", 8192}, {"attn_logit_softcapping", 50}, {"final_logit_softcapping", 30}});
  set_gemma_defaults(config);
  nn::AttentionSpec attention = read_gemma_attention(config);
  attention.rope = read_rope(config, attention.head_dim);
  attention.softcap = read_softcap(config, "attn_logit_softcapping");
  return read_gemma_model(config, read_zero_centered_norm(config), attention,
                          {true, [](int64_t layer) { return layer % 2 == 0; }});
}
