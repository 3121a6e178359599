#pragma once

#include <optional>
#include <vector>

#include "shoal/nn/experts.h"
#include "shoal/nn/layers.h"

namespace shoal::nn {

// A mixture of experts in place of a block's MLP. Under tensor parallelism each rank has a slice of every
// expert.
class MoE {
 public:
  MoE(ParameterTable& table, const std::string& block, const ModelConfig& config, int64_t layer);

  at::Tensor operator()(const at::Tensor& input, const ForwardContext& context) const;

 private:
  struct Shared {
    Mlp mlp;
    Linear gate;
  };

  ops::Routing route(const at::Tensor& x, const ForwardContext& context) const;

  ExpertConfig settings_;
  int64_t layer_;
  Noise jitter_;
  Linear router_;
  Experts experts_;
  std::optional<Shared> shared_;
};

}  // namespace shoal::nn
