#include "shoal/models/family.h"

// Llama with constant factors on the embeddings, the attention scores, the branches and the logits.
shoal::nn::ModelConfig shoal::models::families::granite(nn::Fields& config) {
  nn::ModelConfig model = llama(config);
  model.embedding_scale = config.get("embedding_multiplier", 1.0);
  const double divisor = config.get("logits_scaling", 1.0);
  if (divisor == 0) config.refuse("logits_scaling", "the logits are divided by it");
  model.logit_scale = 1 / divisor;
  for (nn::LayerSpec& layer : model.layers) {
    layer.find<nn::AttentionSpec>()->scale = config.get("attention_multiplier", 1.0F);
    layer.mixer().scale = layer.feed_forward().scale = config.get("residual_multiplier", 1.0);
  }
  return model;
}
