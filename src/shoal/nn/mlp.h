#pragma once

#include "shoal/backend/ops/activation.h"
#include "shoal/nn/linear.h"

namespace shoal::nn {

class Mlp;

struct MlpNames {
  std::vector<std::string> up = {"gate_proj", "up_proj"};  // One name if they are fused, or there is no gate.
  std::string down = "down_proj";
};

struct MlpSpec {
  using Builds = Mlp;

  std::string prefix = "mlp.";
  MlpNames names;
  int64_t intermediate_size = 0;
  ops::Activation activation = ops::Activation::Silu;
  bool gated = true;  // down(activation(gate(x)) * up(x)), rather than down(activation(up(x))).
  bool bias = false;
  bool transposed = false;  // The matrices are stored as [inputs, outputs].
};

// A dense feed-forward network. Under tensor parallelism a rank has a slice of the intermediate features.
class Mlp final : public Module {
 public:
  Mlp(const Scope& scope, const MlpSpec& spec);

  at::Tensor forward(const at::Tensor& x, const ForwardContext& context) const override;
  at::Tensor forward_for_graph(const at::Tensor& x, const ForwardContext& context) const override;
  bool describe(Description& description) const override;

 private:
  at::Tensor activations(const at::Tensor& x, const ForwardContext& context) const;

  MlpSpec spec_;
  Linear up_, down_;  // `up_` includes the gate.
};

}  // namespace shoal::nn
