#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <string>
#include <vector>

#include "shoal/config/settings.h"
#include "shoal/kernels/common/formulas.h"
#include "shoal/layout/tensor_spec.h"
#include "shoal/optim/elementwise.h"
#include "shoal/optim/schedule.h"

namespace shoal::optim {

// What a formula's direction needs of the whole tensor before it is applied.
enum class Shaping {
  None,           // The formula has moved the weight itself.
  Orthogonalize,  // Muon.
  TrustRatio,     // LAMB.
};

// How one parameter changes at one step.
struct Rule {
  kernels::Formula formula;
  Shaping shaping = Shaping::None;
  kernels::Descend descent{};  // Applies the shaped direction.

  // `part` is where the chunk lies in this rank's flat share of the parameter.
  void apply(layout::Range /*part*/, float gradient_scale, const Chunk& chunk) const {
    apply_formula(formula, gradient_scale, chunk);
  }

  // Whether that is the whole update, and changes nothing but the chunk's `after`.
  bool can_be_taken_back() const { return shaping == Shaping::None; }
};

// The mathematics of every optimizer. It holds no state and knows nothing of ranks.
class Optimizer {
 public:
  explicit Optimizer(const config::OptimizerSettings& settings) : settings_(settings) {}

  // The fp32 values kept for each of the parameter's elements, named as in PyTorch.
  std::vector<std::string> state_names(const layout::TensorSpec& spec) const;

  // `step` counts this parameter's own updates, from 1.
  Rule rule(const layout::TensorSpec& spec, const Schedule::Values& now, int64_t step) const;

  // Replaces the flat direction of a whole tensor, not of a rank's share, with Muon's update.
  void orthogonalize(const layout::TensorSpec& spec, const at::Tensor& direction) const;

  // Roughly in proportion to the time that orthogonalize takes.
  double orthogonalize_cost(const layout::TensorSpec& spec) const;

  double trust_ratio(double weight_norm, double direction_norm) const;

  // Under Muon, two lines on which of these trainable tensors get which rule; otherwise empty.
  std::string describe_split(std::span<const layout::TensorSpec> specs) const;

 private:
  // Muon takes each head of each matrix of a stack on its own.
  struct Blocks {
    int64_t matrices, heads;
    int64_t outputs, inputs;  // Of one block.
  };

  config::OptimizerKind kind_for(const layout::TensorSpec& spec) const;
  Blocks muon_blocks(const layout::TensorSpec& spec) const;

  config::OptimizerSettings settings_;
};

}  // namespace shoal::optim
