#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "shoal/training/engine/gradients.h"
#include "shoal/training/engine/stowed.h"
#include "shoal/training/optim/loss_scale.h"
#include "shoal/training/zero/param_coordinator.h"
#include "shoal/training/zero/zero_optimizer.h"

namespace shoal::engine {

// One of the caller's parameters.
struct Member {
  layout::TensorSpec spec;
  at::Tensor tensor;  // A leaf. Its values are the same on all data-parallel ranks.
  size_t unit = 0;
  std::shared_ptr<Stowed> stowed;  // Has the values instead, if set.
};

struct StepResult {
  double gradient_norm;                   // Before clipping.
  std::optional<std::string> non_finite;  // A parameter whose gradient made the step be skipped.
};

// Trains tensors that belong to a model of which it knows nothing else. They keep their identity and shape,
// but their data moves into the engine's buffers. The caller enters and leaves units through passes(), runs
// backward on its loss times loss_scale(), and calls step().
//
// Methods that read or change values are collective. Parameters are numbered as the members were.
class TrainEngine {
 public:
  TrainEngine(const std::vector<std::string>& unit_names, const std::vector<Member>& members,
              const config::TrainSettings& settings, optim::Optimizer optimizer, const zero::Groups& groups,
              int64_t steps_per_epoch);

  size_t size() const { return slots_.size(); }
  const at::Tensor& tensor(size_t index) const { return parameters_.at(index).value(); }
  size_t unit_of(size_t index) const { return slots_.at(index).unit; }
  zero::ParamShard& shard(size_t index) const { return *slots_.at(index).shard; }
  bool releases_weights() const { return !model_.policy().keep_weights; }

  zero::ShardedModel& model() { return model_; }
  zero::ParamCoordinator& coordinator() { return coordinator_; }
  Gradients& gradients() { return gradients_; }
  zero::ZeroOptimizer& zero_optimizer() { return zero_optimizer_; }
  optim::LossScaler& scaler() { return scaler_; }

  // For an optimizer of groups: their settings from now on.
  void set_groups(std::vector<optim::Group> groups);

  // Before the last backward of a step, for SuperOffload: what step() will probably be given.
  void expect(const optim::Schedule::Values& now);
  StepResult step(const optim::Schedule::Values& now);
  void discard_gradients();

  // After a step, once the caller has accounted for it.
  void refuse_endless_skips() const;

  // As the stepper's, and then the tensors have the weights.
  void show_pending_updates(bool shown);
  void apply_pending_updates();

  // Weights and masters that the next methods give include ZenFlow's pending updates, except those that are
  // lent during a pass. Values that are written replace those updates.

  // The whole tensor, or else this rank's flat piece, in fp32. Undefined if the parameter has no such values
  // now.
  at::Tensor read(size_t index, zero::Field field, bool whole);
  void write(size_t index, zero::Field field, const at::Tensor& values, bool whole);

  // A copy of the whole weight on `rank` alone.
  at::Tensor collect_weight(size_t index, int rank);

  // A copy of a released weight, at which the caller points the tensor until take_back. Undefined, and no
  // loan, if weights are kept.
  at::Tensor lend(size_t index);
  void take_back(size_t index);

  // Gives the parameter these weights. A master keeps its precision wherever it still rounds to the weight.
  void edit(size_t index, const at::Tensor& weights);

  // The caller has a view of the weight whose edits its version does not count, as Python's `.data` is. From
  // now on each step compares the weight with its master.
  void note_untracked_alias(size_t index) { slots_.at(index).has_untracked_alias = true; }

  // For those who use the pieces directly: before they do, and after they have changed weights.
  void settle();
  void publish_weights();

 private:
  struct Slot {
    size_t unit;
    bool required_gradient;  // At the start.
    at::Tensor original;     // Until it is loaded.
    zero::ParamShard* shard = nullptr;
    at::Tensor home;  // Where the tensor should point.
    int64_t version = 0;
    bool lent = false;
    bool has_untracked_alias = false;
  };

  std::vector<nn::UnitSpec> adopt(const std::vector<std::string>& unit_names,
                                  const std::vector<Member>& members);
  void load(const std::vector<Member>& members);
  void notice_edits(size_t index);
  void absorb(size_t index, const at::Tensor& weights);
  void publish_unit(size_t unit);

  std::deque<ops::Parameter> parameters_;
  std::vector<Slot> slots_;
  std::vector<int64_t> resting_;  // By unit: how many of its parameters are not lent.
  double max_gradient_norm_;
  std::string last_non_finite_;
  optim::LossScaler scaler_;
  optim::Optimizer optimizer_;
  zero::ShardedModel model_;
  zero::ZeroOptimizer zero_optimizer_;
  zero::ParamCoordinator coordinator_;
  Gradients gradients_;
};

}  // namespace shoal::engine
