#pragma once

#include <span>

#include "shoal/backend/ops/expert_groups.h"
#include "shoal/backend/ops/packed_weight.h"

namespace shoal::ops {

// Each span holds one matrix for each expert.
struct PackedExperts {
  std::span<const PackedWeight> gate_up;
  std::span<const PackedWeight> down;
  Glu glu;
  bool interleaved = false;            // As split_gate_up takes it.
  at::Tensor gate_up_bias, down_bias;  // Contiguous fp32 [experts, outputs], or undefined.

  int64_t count() const { return std::ssize(down); }
};

// For each token of x, the weighted sum of its experts' outputs, added in the order of the routing.
at::Tensor mix_experts(const at::Tensor& x, const PackedExperts& experts, const Routing& routing);

}  // namespace shoal::ops
