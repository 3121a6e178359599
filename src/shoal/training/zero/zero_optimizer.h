#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shoal/core/json.h"
#include "shoal/training/optim/optimizer.h"
#include "shoal/training/zero/sharded_model.h"
#include "shoal/training/zero/zenflow_interval.h"

namespace shoal::zero {

class SuperOffload;
class ZenFlow;

// The same on every rank.
struct GradientStats {
  double norm = 0;  // Over all trainable parameters, without the loss scale.
  double clipped_norm = 0;
  std::optional<std::string> non_finite;  // The last parameter whose gradient has an infinity or NaN.
  std::vector<ParamShard*> used;  // Those to which some rank gave a gradient. The rest are left alone.
  float gradient_scale = 1;       // Unscales and clips.
};

// The optimizer step, for every stage, precision, tier and rule: survey, then finish. Both are collective.
// It is called into during passes, so make it before the model's ParamCoordinator and destroy it after.
class ZeroOptimizer {
 public:
  // `steps_per_epoch` is for ZenFlow, and is 0 if it is not known.
  ZeroOptimizer(ShardedModel& model, const optim::Optimizer& optimizer, int64_t steps_per_epoch = 0);
  ZeroOptimizer(const ZeroOptimizer&) = delete;
  ZeroOptimizer& operator=(const ZeroOptimizer&) = delete;
  ~ZeroOptimizer();

  // Before the last backward of a step: what survey and finish will probably be given. SuperOffload starts
  // from that. The result is the same if it is wrong, or never said.
  void prepare_step(const optim::Schedule::Values& now, double loss_scale);

  // A `max_norm` of 0 turns clipping off.
  GradientStats gradient_stats(double loss_scale, double max_norm);

  // Updates the used parameters, unless a gradient is not finite. Either way it then discards the gradients.
  void step(const GradientStats& gradient_stats, const optim::Schedule::Values& now);

  // The next gradients start from zero.
  void discard_gradients();

  // The share of the last step's updates that were made during backward and kept; nothing without
  // SuperOffload.
  std::optional<double> speculation_kept() const;

  // ZenFlow leaves updates pending between steps. Whatever is saved or evaluated must include them: to save,
  // read the pieces' complete fields. These change values, so all ranks must make the same calls.
  bool has_pending_updates() const;

  // Makes the weights that passes use the complete ones, or else those that the next step must start from.
  // Going there and back leaves no trace. Returns whether it marked the weights stale.
  bool show_pending_updates(bool shown);

  // Ends ZenFlow's interval now, which changes the steps that follow.
  void apply_pending_updates();

  // For a piece that has been assigned new values.
  void drop_pending_updates(const ParamShard& shard);

  // What a checkpoint needs besides the pieces, whatever the layout; null if nothing. Restore it after those.
  // That may change the weights, and marks them stale.
  Json state() const;
  void restore(const Json& state, const StateSource& checkpoint);

 private:
  void mark_weights_stale();
  void on_gradient_reduced(ParamShard& shard, const at::Tensor& gradient, bool last_micro_batch);
  std::vector<double> local_squared_gradient_norms();

  ShardedModel& model_;
  const optim::Optimizer& optimizer_;
  // Gradients that rest apart are measured on their way there. By piece: the sum, and the version that it is
  // of.
  at::Tensor squared_norms_;
  std::vector<std::optional<uint64_t>> squared_norm_versions_;
  std::unique_ptr<SuperOffload> super_offload_;
  std::unique_ptr<ZenFlow> zenflow_;
};

// The name of a trainable parameter with a weight that is not finite, or too large to square. Collective.
std::optional<std::string> find_diverged(const ShardedModel& model);

}  // namespace shoal::zero
