#pragma once

#include <optional>
#include <span>
#include <vector>

#include "shoal/training/zero/sharded_model.h"
#include "shoal/training/zero/worker.h"

namespace shoal::zero {

// SuperOffload. A worker updates each offloaded piece as soon as backward has summed its gradient, on the
// guess that nothing will be clipped. The results go to the piece's spares, so a wrong guess leaves no trace,
// and a right one has the bits of the plain update.
class SuperOffload {
 public:
  SuperOffload(ShardedModel& model, const optim::Optimizer& optimizer);

  void prepare_step(const optim::Schedule::Values& now, float gradient_scale);

  // The piece's gradient is complete. Called during backward, on the thread that summed it.
  void start(ParamShard& shard);

  // Makes the right guesses the pieces' own values, and returns the pieces that still need their update.
  std::vector<ParamShard*> commit(std::span<ParamShard* const> param_shards,
                                  const optim::Schedule::Values& now, float gradient_scale);

  // Ends a step, or its gradients.
  void discard();

  double share_kept() const { return share_kept_; }

 private:
  struct Speculation {
    optim::Rule rule;
    std::vector<uint64_t> versions;  // Of what it was made from; empty until it has started.
  };

  std::vector<uint64_t> launch(const ParamShard& shard, const optim::Rule& rule, float gradient_scale);
  bool is_valid(const ParamShard& shard, const optim::Rule& rule) const;

  ShardedModel& model_;
  const optim::Optimizer& optimizer_;
  std::vector<std::optional<Speculation>> speculations_;  // By piece.
  std::optional<float> expected_scale_;
  // Clipping comes in long runs, in which guessing would only take memory bandwidth from backward.
  bool last_step_clipped_ = false;
  double share_kept_ = 0;
  CoreSplit cores_;
  Worker worker_;
};

}  // namespace shoal::zero
