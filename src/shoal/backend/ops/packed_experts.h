#pragma once

#include <span>

#include "shoal/backend/ops/packed_weight.h"
#include "shoal/backend/ops/routing.h"

namespace shoal::ops {

struct PackedExpert {
  PackedWeight gate_up;  // As gated_linear takes it.
  PackedWeight down;
};

// For each token of x, the weighted sum of its experts' outputs, added in the routing's order.
at::Tensor mix_experts(const at::Tensor& x, std::span<const PackedExpert> experts, const Routing& routing);

}  // namespace shoal::ops
