#pragma once

#include <vector>

#include "shoal/inference/model_runner.h"
#include "shoal/io/config/settings.h"
#include "shoal/io/data/objective.h"
#include "shoal/models/metadata.h"

namespace shoal::memory {

// The sizes that the memory plan needs of a model, for the tensor-parallel rank with the most parameters,
// before ZeRO shards them. They come from nn::Decoder::describe.
struct Inventory {
  // Parameters that differ only in name, such as a layer's experts.
  struct TensorKind {
    layout::TensorSpec spec;
    double elements;  // Summed over them.
  };

  struct Unit {
    std::vector<TensorKind> tensors;
    double trainable = 0;  // These two count elements.
    double all = 0;
    nn::Activations activations;
    bool has_backward = false;
  };

  // Uses only the dtype and the tensor-parallel settings. `quiet` suppresses the warnings about the split.
  Inventory(const models::ModelMetadata& model, const config::TrainSettings& settings,
            data::ObjectiveKind objective, bool on_gpu, bool quiet);

  bool on_gpu;
  DType activation_dtype;
  std::vector<Unit> units;  // The root unit, then the layers.
  double hidden_size;
  bool shares_prompts = false;  // Whether a prompt runs once for all its completions, however long.
  double head_ids = 0;          // The part of the vocabulary whose logits this rank computes.
  double logit_chunks = 1;      // How many chunks of logits the loss holds at once.
  double multiplies_per_token = 0;

  // A frozen base that exists only in packed form. It is in no unit, since ZeRO does not see it.
  double packed_elements = 0;
  double packed_bytes = 0;
  double dequantized_bytes = 0;  // The largest block of it that a GPU widens for a product.

  // These are for GRPO's sampler.
  inference::ModelInfo generation{};  // Only the fields that size the KV cache and the batches are set.
  double repacked_bytes = 0;          // What it packs at each step: all but that frozen base.
  bool is_own_reference = false;      // Whether turning the adapter off gives the starting model.

  // These are totals over all tensor-parallel ranks.
  int64_t parameters = 0;
  std::vector<int64_t> trainable_parameters;  // By unit.
};

}  // namespace shoal::memory
