#pragma once

#include <map>
#include <string>

#include "shoal/core/dtype.h"
#include "shoal/core/layout/tensor_spec.h"
#include "shoal/nn/model_config.h"

// What the operations in ops/ allocate. tests/python/training/test_plan.py holds these counts to real runs.
namespace shoal::memory {

inline constexpr double kFp32 = 4;  // Bytes.

// Bytes that grow with a micro-batch. Sizes are doubles throughout the plan, so that no product overflows.
struct Demand {
  double per_token = 0;
  double per_pair = 0;  // Of tokens in one row, where attention makes a whole matrix of scores.
  double fixed = 0;

  double at(double tokens, double pairs) const { return per_token * tokens + per_pair * pairs + fixed; }
};

struct Activations {
  Demand kept;     // From forward until backward.
  Demand scratch;  // The most that forward or backward holds besides.
};

// One rank's shares of a unit's parameters.
using Specs = std::map<std::string, layout::TensorSpec, std::less<>>;

struct Arithmetic {
  DType dtype;
  bool on_gpu;
  bool lora_dropout;
};

// `module` is the block's name, with a final dot.
Activations block_activations(const nn::ModelConfig& config, const nn::LayerConfig& layer,
                              const std::string& module, const Specs& specs, const Arithmetic& arithmetic);

// Of all that lies around the blocks. The scratch is the loss's, but for the logits.
Activations root_activations(const nn::ModelConfig& config, const Specs& specs, const Arithmetic& arithmetic);

// The logits of one chunk of the loss, for this rank's `ids` of the vocabulary.
double logit_bytes(double tokens, double ids, const Arithmetic& arithmetic);

}  // namespace shoal::memory
