#pragma once

#include <optional>
#include <span>
#include <vector>

#include "shoal/training/zero/sharded_model.h"
#include "shoal/training/zero/worker.h"

namespace shoal::zero {

// Speculative optimizer steps. A worker updates each offloaded shard as soon as its gradient is reduced,
// assuming that the step will not be clipped. It writes to the shard's speculative buffers, so a wrong
// assumption needs no rollback, and a right one gives the same bits as the normal update.
class SuperOffload {
 public:
  SuperOffload(ShardedModel& model, const optim::Optimizer& optimizer);

  void prepare_step(const optim::Schedule::Values& now, float gradient_scale);

  // Starts a shard's update. It is called during backward, on the thread that reduced the gradient.
  void start(ParamShard& shard);

  // Swaps in the results of the valid speculations, and returns the shards that still need the normal update.
  std::vector<ParamShard*> commit(std::span<ParamShard* const> param_shards,
                                  const optim::Schedule::Values& now, float gradient_scale);

  // Drops all speculations.
  void discard();

  double share_kept() const { return share_kept_; }

 private:
  struct Speculation {
    optim::Rule rule;
    std::vector<uint64_t> versions;  // Of the input buffers when the update started; empty until then.
  };

  std::vector<uint64_t> launch(const ParamShard& shard, const optim::Rule& rule, float gradient_scale);
  bool is_valid(const ParamShard& shard, const optim::Rule& rule) const;

  ShardedModel& model_;
  const optim::Optimizer& optimizer_;
  std::vector<std::optional<Speculation>> speculations_;  // One for each ParamShard.
  std::optional<float> expected_scale_;
  // Clipped steps tend to come in long runs, in which speculating would only take bandwidth from backward.
  bool last_step_clipped_ = false;
  double share_kept_ = 0;
  CoreSplit cores_;
  Worker worker_;
};

}  // namespace shoal::zero
