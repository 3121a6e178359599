#pragma once

#include "shoal/training/objectives/grpo_sampler.h"
#include "shoal/training/objectives/policy_model.h"

namespace shoal::objectives {

// Group relative policy optimization. Each step samples several completions of each prompt, and makes those
// likelier whose reward is above their group's mean. grpo_loss.h has the formulas.
//
// The loss is the mean over the step's completion tokens. An evaluation's loss is minus the mean reward.
class Grpo : public engine::Objective {
 public:
  // With `beta` above 0, the reference is the sampler's if it has one, and otherwise the model without its
  // adapter. `reports_times` adds the sampler's times to the metrics.
  Grpo(const PolicyModel& model, GrpoSampler sampler, double beta, bool reports_times);

  engine::MicroBatches prepare(std::span<const int64_t> rows, bool training) override;
  void start_evaluation(const engine::Batches& /*batches*/) override { totals_ = {}; }
  Json take_metrics() override;

 private:
  class Batch;

  // Of a step or an evaluation.
  struct Totals {
    // These are the same on every rank.
    bool is_training = false;
    int64_t groups = 0, constant_groups = 0, truncated = 0;
    int64_t prompt_tokens = 0, completion_tokens = 0;  // A prompt counts once for each of its samples.
    double reward = 0;
    Json samples = Json::array();

    // These are of this rank's micro-batches.
    double logprob_gap = 0, kl = 0;
  };

  void tally(std::span<const ScoredGroup> groups);
  void warn_of_constant_rewards(std::span<const ScoredGroup> groups);
  engine::MicroBatches make_batches(std::vector<ScoredGroup> groups);
  bool is_first_data_rank() const;

  PolicyModel model_;
  GrpoSampler sampler_;
  double beta_;
  bool reports_times_;
  Totals totals_;
  int64_t constant_groups_in_a_row_ = 0;
  bool has_warned_ = false;
};

}  // namespace shoal::objectives
