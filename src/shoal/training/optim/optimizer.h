#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <span>
#include <string>
#include <vector>

#include "shoal/core/layout/tensor_spec.h"
#include "shoal/io/config/settings.h"
#include "shoal/training/optim/elementwise.h"
#include "shoal/training/optim/schedule.h"

namespace shoal::optim {

using config::Postprocess;

// Someone else's elementwise update. It changes a chunk of the named parameter's master and state in place.
using ForeignUpdate = std::function<void(const std::string& name, const at::Tensor& master,
                                         const at::Tensor& gradient, const std::vector<at::Tensor>& state)>;

// The parameters that share a rule, as one of torch.optim's groups does.
struct Group {
  config::OptimizerSettings settings;  // With the rates and betas of the step at hand.
  ForeignUpdate foreign;               // Replaces the settings, if set.
  std::vector<std::string> foreign_states;
};

// An update that may also be someone else's.
struct Rule : config::Update {
  std::function<void(const Values&, const at::Tensor& gradient)> foreign;  // Replaces the formula, if set.

  void apply(float gradient_scale, const Chunk& chunk) const;

  // Whether that is the whole update, and changes nothing but the chunk's `after`.
  bool can_be_taken_back() const { return postprocess == Postprocess::None && !foreign; }
};

// Gives each parameter its rule. It holds no state and knows nothing of ranks.
class Optimizer {
 public:
  // One group, whose rates and betas come from a schedule.
  explicit Optimizer(const config::OptimizerSettings& settings) : groups_{{settings}}, scheduled_(true) {}

  // Each spec names its group, and `now` is ignored: set_groups() gives each step's values.
  static Optimizer of_groups(std::vector<Group> groups);
  void set_groups(std::vector<Group> groups);

  // The fp32 values kept for each of the parameter's elements, named as in PyTorch.
  std::vector<std::string> state_names(const layout::TensorSpec& spec) const;

  // `step` counts this parameter's own updates, from 1.
  Rule rule(const layout::TensorSpec& spec, const Schedule::Values& now, int64_t step) const;

  // Replaces the flat direction of a whole tensor, not of a rank's share, with Muon's update.
  void orthogonalize(const layout::TensorSpec& spec, const at::Tensor& direction) const;

  // Roughly in proportion to the time that orthogonalize takes.
  double orthogonalize_cost(const layout::TensorSpec& spec) const;

  double trust_ratio(const layout::TensorSpec& spec, double weight_norm, double direction_norm) const;

  // Under Muon, two lines on which of these trainable tensors get which rule; otherwise empty.
  std::string describe_split(std::span<const layout::TensorSpec> specs) const;

 private:
  // Muon takes each head of each matrix of a stack on its own. A convolution's kernel is one matrix.
  struct Blocks {
    int64_t matrices, heads;
    int64_t outputs, inputs;  // Of one block.
  };

  const Group& group_of(const layout::TensorSpec& spec) const { return groups_.at(spec.group); }
  config::OptimizerKind kind_for(const layout::TensorSpec& spec) const;
  Blocks muon_blocks(const layout::TensorSpec& spec) const;

  std::vector<Group> groups_;
  bool scheduled_;
};

}  // namespace shoal::optim
