#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <memory>
#include <span>

#include "shoal/backend/ops/expert_groups.h"

namespace shoal::nn {

// The routers' auxiliary loss for one forward pass. For one sequence it is num_experts * sum(f * p) over the
// experts, where f is the fraction of tokens that chose an expert and p its mean probability, both pooled
// over all layers. Each sequence is weighted by its supervised tokens, so the total does not depend on the
// batching.
class LoadBalancingLoss : public std::enable_shared_from_this<LoadBalancingLoss> {
 public:
  // `supervised` holds the indices of the supervised tokens.
  LoadBalancingLoss(double weight, std::span<const int64_t> offsets, const at::Tensor& supervised);

  // Records one layer's choices and `probabilities` [tokens, experts]. Returns the routing's weights, with a
  // backward that also carries this loss's gradient to the router. A recomputed layer overwrites its record.
  at::Tensor observe(int64_t layer, const at::Tensor& probabilities, const ops::Routing& routing);

  // Call it after the last layer. Returns the loss as an fp64 scalar, and makes backward compute the
  // gradients of `gradient_scale` times it.
  at::Tensor finish(float gradient_scale);

 private:
  double weight_;
  at::Tensor sequence_of_token_;
  at::Tensor lengths_, supervised_counts_;  // [sequences, 1]
  std::map<int64_t, at::Tensor> sums_;      // By layer: choices and probabilities, [2, sequences, experts].
  at::Tensor slopes_;                       // The gradient of a probability: [sequences, experts].
};

}  // namespace shoal::nn
