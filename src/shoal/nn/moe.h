#pragma once

#include <optional>

#include "shoal/nn/mlp.h"

namespace shoal::nn {

class MoE;

struct ExpertNames {
  std::string router = "mlp.gate";
  std::string module = "mlp.experts.";
  MlpNames each;         // The modules under each expert's index.
  bool stacked = false;  // If set, `each` instead names two 3-D tensors that hold all the experts.
};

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

// A mixture of experts with a softmax top-k router. Each expert is a gated MLP. Under tensor parallelism a
// rank has a slice of every expert.
class MoE final : public Module {
 public:
  MoE(const Scope& scope, const MoeSpec& spec);

  at::Tensor forward(const at::Tensor& input, const ForwardContext& context) const override;
  bool describe(Description& description) const override;

 private:
  void add_experts(const Scope& scope);
  at::Tensor add_jitter(const at::Tensor& x, const ForwardContext& context) const;
  ops::Routing route(const at::Tensor& x, const ForwardContext& context) const;
  at::Tensor mix_for_training(const at::Tensor& x, const ops::Routing& routing) const;
  void describe_experts(Description& description) const;

  const TensorGroup& group_;
  MoeSpec spec_;
  int64_t layer_;
  Dropout jitter_;
  Linear router_;
  const Weight* gate_up_;  // These two hold the matrices of all the experts.
  const Weight* down_;
  std::optional<Mlp> shared_;
  std::optional<Linear> shared_gate_;
};

}  // namespace shoal::nn
