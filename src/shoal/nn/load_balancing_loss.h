#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <memory>
#include <span>

#include "shoal/backend/ops/routing.h"
#include "shoal/nn/model_config.h"

namespace shoal::nn {

// The routers' auxiliary loss over one pass. A sequence's is experts x the sum, over the experts, of the
// share of tokens that chose one times its mean probability, with all layers pooled. Each sequence has its
// own, counted once for each of its supervised tokens, so the total does not depend on how rows fall into
// batches.
class LoadBalancingLoss : public std::enable_shared_from_this<LoadBalancingLoss> {
 public:
  // `supervised` holds the places of the supervised tokens.
  LoadBalancingLoss(const ExpertConfig& experts, std::span<const int64_t> offsets,
                    const at::Tensor& supervised);

  // Notes one layer's choices, from `probabilities` [tokens, experts]. Returns the routing's weights, through
  // which backward brings this loss's gradient to the router. A layer that runs again replaces its notes.
  at::Tensor observe(int64_t layer, const at::Tensor& probabilities, const ops::Routing& routing);

  // After the last layer: the unscaled loss as one fp64 value. Backward will be of `gradient_scale` times it.
  at::Tensor settle(float gradient_scale);

 private:
  ExpertConfig experts_;
  at::Tensor sequence_of_token_;
  at::Tensor lengths_, supervised_counts_;  // [sequences, 1]
  std::map<int64_t, at::Tensor> sums_;      // By layer: choices and probabilities, [2, sequences, experts].
  at::Tensor slopes_;                       // The gradient of a probability: [sequences, experts].
};

}  // namespace shoal::nn
