#pragma once

#include <optional>

#include "shoal/nn/experts.h"
#include "shoal/nn/mlp.h"
#include "shoal/nn/noise.h"

namespace shoal::nn {

class MoE;

struct MoeSpec {
  using Builds = MoE;

  // An MLP that every token visits. Its output is multiplied by the sigmoid of a one-output linear layer.
  struct SharedExpert {
    MlpSpec mlp;
    std::string gate;
  };

  ExpertNames names;
  int64_t num_experts = 0;
  int64_t top_k = 0;
  int64_t intermediate_size = 0;
  bool renormalize = true;   // The weights of a token's chosen experts are scaled to sum to 1.
  double router_jitter = 0;  // Multiplicative noise on the input, in training.
  std::optional<SharedExpert> shared;
};

// A mixture of experts with a softmax top-k router. Under tensor parallelism a rank has a slice of every
// expert.
class MoE final : public Module {
 public:
  MoE(const Scope& scope, const MoeSpec& spec);

  at::Tensor forward(const at::Tensor& input, const ForwardContext& context) const override;
  bool describe(Description& description) const override;

 private:
  ops::Routing route(const at::Tensor& x, const ForwardContext& context) const;

  MoeSpec spec_;
  int64_t layer_;
  Noise jitter_;
  Linear router_;
  Experts experts_;
  std::optional<Mlp> shared_;
  std::optional<Linear> shared_gate_;
};

}  // namespace shoal::nn
