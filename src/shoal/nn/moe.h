#pragma once

#include <optional>

#include "shoal/nn/experts.h"
#include "shoal/nn/norm.h"
#include "shoal/nn/router.h"

namespace shoal::nn {

class MoE;

struct MoeSpec {
  using Builds = MoE;

  // The norms around one branch, as in Gemma 4. The router reads the input before any of them.
  struct Norms {
    std::optional<NormSpec> input, output;
  };

  // An MLP that every token visits.
  struct SharedExpert {
    MlpSpec mlp;
    std::string gate;  // Unless empty, a one-output linear layer whose sigmoid multiplies the MLP's output.
    Norms norms;
  };

  ExpertNames names;
  ExpertsSpec experts;
  RouterSpec router;
  double router_jitter = 0;  // Multiplicative noise on the input, in training.
  Norms norms;               // Around the routed experts.
  std::optional<SharedExpert> shared;
};

// A mixture of experts: the sum of the routed experts that a router chooses, and of any shared expert.
class MoE final : public Module {
 public:
  MoE(const Scope& scope, const MoeSpec& spec);

  at::Tensor forward(const at::Tensor& input, const ForwardContext& context) const override;
  bool describe(Description& description) const override;

 private:
  struct Norms {
    Norms(const Scope& scope, const MoeSpec::Norms& spec);

    std::optional<Norm> input, output;
  };

  at::Tensor add_jitter(const at::Tensor& x, const ForwardContext& context) const;

  int64_t hidden_size_;
  int64_t top_k_;
  Dropout jitter_;
  Router router_;
  Experts experts_;
  Norms routed_norms_, shared_norms_;
  std::optional<Mlp> shared_;
  std::optional<Linear> shared_gate_;
};

}  // namespace shoal::nn
