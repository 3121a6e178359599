#pragma once

#include <optional>
#include <vector>

#include "shoal/core/json.h"
#include "shoal/nn/decoder_layer.h"
#include "shoal/nn/storage.h"

namespace shoal::nn {

// The names in the weight files of the modules around the layers. Each spec inside a layer carries its own.
// All the defaults are Llama's.
struct Names {
  std::string root = "model.";  // The prefix of everything but the head.
  std::string embedding = "embed_tokens";
  std::string layers = "layers";

  std::string embedding_weight() const { return root + embedding + ".weight"; }
  std::string layer(int64_t index) const { return root + layers + "." + std::to_string(index); }
};

// A trained embedding of each position, which limits the length of a sequence.
struct LearnedPositions {
  std::string name;
  int64_t offset = 0;  // The row that the first token reads.
};

// A second embedding, from which every layer gets an input of its own. See nn/per_layer_input.h.
struct PerLayerEmbeddingSpec {
  int64_t vocabulary_size;
  int64_t width;  // For one layer.
  NormSpec norm;
};

// The architecture of a model, as its family's file in models/families reads it from config.json: an
// embedding, a list of layers, and an output head.
struct ModelConfig {
  Json json;  // config.json as it was read.
  std::string model_type;
  Names names;
  Storage storage;
  int64_t vocabulary_size;
  int64_t max_positions;
  int64_t hidden_size;
  double initializer_range;

  int64_t embedding_size;  // If it is not hidden_size, a linear layer converts at each end of the layers.
  std::optional<int64_t> padding_id;
  double embedding_scale = 1;
  bool rounds_embedding_scale = false;  // Gemma first rounds the scale to the dtype of the weights.
  double embedding_dropout = 0;
  std::optional<LearnedPositions> learned_positions;
  std::optional<PerLayerEmbeddingSpec> per_layer_embedding;

  std::vector<LayerSpec> layers;
  bool needs_fp32_cache = false;  // Rounding its keys to 16 bits would visibly change what it generates.

  std::optional<NormSpec> final_norm;
  bool tied;  // The output head shares the embedding's weight.
  bool head_bias = false;
  double logit_scale = 1;
  float logit_softcap = 0;        // Unless it is 0, logits become softcap * tanh(logit / softcap).
  double router_loss_weight = 0;  // The coefficient of the LoadBalancingLoss, or 0 for none.
  // MoeSpec's top_k and renormalize. The base model's fingerprint covers them even if every layer is dense.
  std::pair<int64_t, bool> routing = {0, true};

  std::string head_weight() const { return tied ? names.embedding_weight() : kHeadName; }

  // The first module spec of this type in any layer, or null.
  template <typename Spec>
  const Spec* find() const {
    for (const LayerSpec& layer : layers) {
      if (const Spec* spec = layer.find<Spec>()) return spec;
    }
    return nullptr;
  }
};

}  // namespace shoal::nn
