#pragma once

#include <optional>
#include <vector>

#include "shoal/backend/ops/packed_experts.h"
#include "shoal/nn/layers.h"

namespace shoal::nn {

// A mixture of experts in place of a block's MLP. Under tensor parallelism each rank has a slice of every
// expert.
class MoE {
 public:
  MoE(ParameterTable& table, const std::string& block, const ModelConfig& config, int64_t layer);

  void pack(const Packing& packing);
  at::Tensor operator()(const at::Tensor& input, const ForwardContext& context) const;

 private:
  // One matrix of every expert: a parameter for each, or a single stack.
  using Matrices = std::vector<ops::Parameter*>;

  struct Shared {
    Mlp mlp;
    Linear gate;
  };

  void add_experts(ParameterTable& table, const std::string& module, const ModelConfig& config);
  ops::Routing route(const at::Tensor& x, const ForwardContext& context) const;
  at::Tensor mix_differentiably(const at::Tensor& x, const ops::Routing& routing) const;

  const TensorGroup& group_;
  ExpertConfig settings_;
  int64_t layer_;
  Noise jitter_;
  Linear router_;
  std::vector<Matrices> gate_up_;  // Two, or one that holds both.
  Matrices down_;
  std::vector<ops::PackedExpert> packed_;
  std::optional<Shared> shared_;
};

}  // namespace shoal::nn
