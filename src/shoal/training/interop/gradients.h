#pragma once

#include <map>
#include <set>

#include "shoal/training/engine/train_engine.h"

namespace shoal::interop {

// The gradients of the step under way, as a training script sees them: whole, averaged over the ranks and
// without the loss scale. They are stored as sharded fp32 sums.
//
// A script sees them from a backward until the end of that micro-batch. So the usual zero_grad() after a
// step finds nothing to drop, even while micro-batches are still being accumulated.
class Gradients {
 public:
  explicit Gradients(engine::TrainEngine& engine);

  // A gradient is its stored sum divided by factor(). The second form assumes a divisor of 1.
  double factor() const { return factor_of_divided_loss() * divisor_; }
  double factor_of_divided_loss() const { return engine_.state().scaler.scale() * model_.world().size(); }

  // The number by which later losses should be divided but are not, as the accumulation is when the caller
  // runs backward itself. The sums are divided instead.
  void set_divisor(double divisor);

  // Call it before anything is added to a gradient. Further calls are cheap.
  void begin_backward();

  // Moves into the sums what autograd left in `.grad`, as it does outside any unit. Not collective.
  void collect();

  // Collective. Afterwards the shards hold the sums of all that has been computed, edited and assigned.
  void complete();

  void end_micro_batch();

  // Call it once the optimizer has used or discarded the sums.
  void forget();

  // Whether the parameter's `.grad` is not None. All ranks give the same answer.
  bool is_visible(const zero::ParamShard& shard) const;

  // Changes whenever the gradient is used up or replaced, so that an old reference to it can be told apart.
  int64_t generation(const zero::ParamShard& shard) const { return generations_[model_.index_of(shard)]; }

  // The tensor that `assign` was given, while it still stands for the gradient. Otherwise undefined.
  at::Tensor assigned(const zero::ParamShard& shard) const;

  // A whole copy, whose edits reach the gradient until the next backward or step. Collective, unless this
  // rank holds all of it already.
  at::Tensor full_gradient(const zero::ParamShard& shard);

  // Replaces the gradient with the mean of the ranks' values, or drops it if they are undefined.
  void assign(const zero::ParamShard& shard, const at::Tensor& values);

  // Moves the edits of gathered copies, and assigned values, into the sums.
  void write_back();

 private:
  void adopt_divisor();
  void agree_on_used();
  void keep_edits(const zero::ParamShard& shard, const at::Tensor& whole);
  void drop(const zero::ParamShard& shard);

  engine::TrainEngine& engine_;
  zero::ShardedModel& model_;
  zero::ParamCoordinator& coordinator_;
  double divisor_ = 1;  // Of the sums that are stored.
  double next_divisor_ = 1;
  bool has_sums_ = false;
  bool visible_ = false;
  bool agreed_ = false;               // Whether the ranks have told each other which parameters they used.
  std::vector<int64_t> generations_;  // By shard.

  // Shards lie in one array, so these are in the same order on every rank.
  std::set<const zero::ParamShard*> dropped_;  // Since the last backward.
  std::map<const zero::ParamShard*, at::Tensor> gathered_, assigned_;
  // Those of `assigned_` that showed a gradient only because another rank might have used the parameter.
  std::set<const zero::ParamShard*> maybe_unused_;
};

}  // namespace shoal::interop
