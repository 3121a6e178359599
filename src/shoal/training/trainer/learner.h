#pragma once

#include <optional>
#include <span>
#include <string>

#include "shoal/io/config/settings.h"
#include "shoal/io/data/dataset.h"
#include "shoal/models/model.h"
#include "shoal/training/trainer/batch.h"
#include "shoal/training/zero/param_coordinator.h"
#include "shoal/training/zero/zero_optimizer.h"

namespace shoal::trainer {

// On this rank. Communication is the time spent waiting for it, and is part of none of the others.
struct PhaseSeconds {
  double data = 0;  // Reading and tokenizing the rows.
  double forward = 0;
  double backward = 0;
  double communication = 0;
  double optimizer = 0;
};

struct StepOutcome {
  std::optional<double> loss;           // None if no token was supervised.
  std::optional<double> gradient_norm;  // Before clipping. None if the step was skipped.
  std::optional<double> clipped_norm;
  std::optional<std::string> non_finite;  // A parameter whose gradient made the step be skipped.
  int64_t tokens = 0;
  int64_t supervised_tokens = 0;
  PhaseSeconds phases;
  int64_t sent_bytes = 0;
  std::optional<swap::Traffic> disk;
  std::optional<double> speculation_kept;
};

// A model in training on this rank: it turns rows into updates. Its methods are collective, and take the rows
// of all ranks.
class Learner {
 public:
  // Reads this rank's pieces of the model, which must outlive it.
  Learner(const models::Model& model, const config::TrainSettings& settings, bool activation_checkpointing,
          const zero::Groups& groups, int64_t steps_per_epoch);

  zero::ShardedModel& sharded() { return sharded_; }
  zero::ZeroOptimizer& zero_optimizer() { return zero_optimizer_; }

  StepOutcome step(const data::Dataset& data, std::span<const int64_t> rows, RandomKey noise,
                   const optim::Schedule::Values& rates, double loss_scale);

  // The mean loss over the supervised tokens, of the model that would be saved now.
  double evaluate(const data::Dataset& data);

 private:
  std::vector<MicroBatch> read_share(const data::Dataset& data, std::span<const int64_t> rows,
                                     std::optional<RandomKey> noise) const;
  nn::Decoder::Forward forward(const nn::Batch& batch);
  // Sums numbers that are equal throughout each tensor-parallel group, counting each group once.
  template <typename Number>
  void sum_over_rows(std::span<Number> numbers, std::string_view what) const;
  at::Tensor accumulate(const MicroBatch& batch, float gradient_scale, bool last, PhaseSeconds& phases);

  const nn::Decoder& decoder_;
  int64_t micro_batch_;
  double max_grad_norm_;
  bool activation_checkpointing_;
  optim::Optimizer optimizer_;
  zero::ShardedModel sharded_;
  zero::ZeroOptimizer zero_optimizer_;
  zero::ParamCoordinator coordinator_;
};

}  // namespace shoal::trainer
