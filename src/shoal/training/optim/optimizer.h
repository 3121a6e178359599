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

// An elementwise optimizer that the user wrote in Python. It updates a chunk of the named parameter's master
// weights and state in place.
using ForeignUpdate = std::function<void(const std::string& name, const at::Tensor& master,
                                         const at::Tensor& gradient, const std::vector<at::Tensor>& state)>;

// The settings of one parameter group, as in torch.optim.
struct Group {
  config::OptimizerSettings settings;  // Has the current step's rates and betas.
  ForeignUpdate foreign;               // Replaces the settings, if set.
  std::vector<std::string> foreign_states;
};

// One parameter's update for one step: a built-in formula, or the user's function.
struct Rule : config::Update {
  std::function<void(const Values&, const at::Tensor& gradient)> foreign;  // Replaces the formula, if set.

  void apply(float gradient_scale, const Chunk& chunk) const;

  // Whether apply() is the whole update and writes only the chunk's `after`, so that SuperOffload can undo
  // it.
  bool is_reversible() const { return postprocess == Postprocess::None && !foreign; }
};

// Chooses each parameter's update rule. It holds no tensors and knows nothing of ranks; zero::ZeroOptimizer
// applies the rules.
class Optimizer {
 public:
  // Makes one parameter group, whose rates and betas come from a schedule.
  explicit Optimizer(const config::OptimizerSettings& settings) : groups_{{settings}}, scheduled_(true) {}

  // Makes several groups, which TensorSpec::group indexes. set_groups() then gives each step's rates and
  // betas, and rule() ignores `now`.
  static Optimizer of_groups(std::vector<Group> groups);
  void set_groups(std::vector<Group> groups);

  // The names, as in PyTorch, of the fp32 state tensors that the parameter needs.
  std::vector<std::string> state_names(const layout::TensorSpec& spec) const;

  // `step` counts this parameter's own updates, from 1.
  Rule rule(const layout::TensorSpec& spec, const Schedule::Values& now, int64_t step) const;

  // Updates an unsharded tensor of the first group in place, computing in fp32, for optimizers such as
  // FusedAdam that a script uses without an engine. Muon is not supported. `state` has contiguous fp32
  // tensors, and the gradient is not changed.
  void update_tensor(int64_t step, const at::Tensor& weight, const at::Tensor& gradient,
                     const std::vector<at::Tensor>& state) const;

  // Turns Muon's momentum direction into its update, in place. `direction` is the flat, unsharded tensor.
  void orthogonalize(const layout::TensorSpec& spec, const at::Tensor& direction) const;

  // Roughly proportional to the time that orthogonalize() takes, for balancing that work among ranks.
  double orthogonalize_cost(const layout::TensorSpec& spec) const;

  // Lamb's factor for the update of one tensor.
  double trust_ratio(const layout::TensorSpec& spec, double weight_norm, double direction_norm) const;

  // Returns log lines that count the trainable tensors which get Muon and which get AdamW. Without Muon, the
  // result is empty.
  std::string describe_muon_use(std::span<const layout::TensorSpec> specs) const;

 private:
  // The blocks that Muon orthogonalizes separately: each matrix of a stack, such as an expert's, and with
  // per_head_muon each head. A convolution's kernel counts as one matrix.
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
