#pragma once

#include <algorithm>
#include <set>
#include <vector>

#include "shoal/core/dtype.h"
#include "shoal/nn/cache.h"
#include "shoal/parallel/tensor_parallel/region.h"

namespace shoal::nn {

class Rope;

// Sizes of one element. Byte counts are doubles throughout the memory plan, so that no product overflows.
inline constexpr double kFp32Bytes = 4;
inline constexpr double kIndexBytes = 8;

// Memory as a function of the micro-batch.
struct ActivationBytes {
  double per_token = 0;
  double per_pair = 0;  // For each pair of tokens in a sequence, where attention stores a matrix of scores.
  double fixed = 0;

  double at(double tokens, double pairs) const { return per_token * tokens + per_pair * pairs + fixed; }
};

struct Activations {
  ActivationBytes saved;    // From forward until backward.
  ActivationBytes scratch;  // The peak of the temporaries in forward or backward.
};

// The result of one walk over a model, which needs no weights. Each module adds to it in a `describe` beside
// its `forward`. The tensor-parallel planner, the memory plan and the inference engine read it, so none of
// them knows any kind of module. Sizes are those of the tensor-parallel rank that the model was built for.
struct Description {
  // How the model would be trained. Only `activations` depends on these two.
  DType dtype = DType::Fp32;
  bool on_gpu = false;

  // One for each of the ParameterTable's units. tests/python/training/test_plan.py compares them with real
  // runs.
  std::vector<Activations> activations;
  std::vector<tensor_parallel::Region> regions;
  CacheSpec cache;
  std::set<const Rope*> ropes;
  int64_t inactive_weights = 0;  // Those that a token is not multiplied by: the experts that it skips.

  double value_bytes() const { return bytes_of(dtype); }

  // The unit that is being described.
  Activations& current() { return activations.back(); }
  void save(double bytes_per_token) { current().saved.per_token += bytes_per_token; }
  void need_scratch(double bytes_per_token) {
    current().scratch.per_token = std::max(current().scratch.per_token, bytes_per_token);
  }
};

}  // namespace shoal::nn
