#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "shoal/core/json.h"
#include "shoal/training/optim/loss_scale.h"

namespace shoal::engine {

// How far training has come. The schedule and every random number are functions of these counts.
struct Progress {
  int64_t steps = 0;  // Includes the skipped ones.
  int64_t skipped_steps = 0;
  int64_t samples = 0;

  int64_t applied_steps() const { return steps - skipped_steps; }

  // These convert to and from a manifest's `progress`, which has other keys too.
  Json to_json() const;
  static Progress from_json(const Json& progress);
};

// The result of one optimizer update. It is the same on every rank.
struct UpdateResult {
  bool applied = false;
  std::optional<double> gradient_norm;  // Before clipping. Empty if there was no update to make.
  std::optional<double> clipped_norm;
  std::optional<std::string> non_finite;  // The parameter whose infinite or NaN gradient skipped the update.
  double loss_scale = 1;                  // The scale in use before the update adjusted it.
};

// The part of a TrainEngine that holds no tensors: the counters, the batch size, the accumulation boundary
// and the loss scale. Python's attributes, such as `global_steps`, are views of it.
struct TrainState : Progress {
  TrainState(const config::TrainSettings& settings, int data_ranks);

  int64_t batch_size() const { return micro_batch * grad_accum * data_ranks; }

  // Whether the current micro-batch is the last of its step.
  bool is_accumulation_boundary() const {
    return forced_boundary.value_or((micro_steps + 1) % grad_accum == 0);
  }

  // Counts a step, which was skipped unless `last_update` was applied.
  void count_step(int64_t rows);

  // For callers that run micro-batches one at a time. At a boundary, call it after the update.
  void count_micro_batch(bool at_boundary);

  void resume(const Progress& progress);

  // Both look at the last update. `step` names it, as in "step 7".
  void warn_if_non_finite(std::string_view step) const;
  void refuse_endless_skips() const;

  int64_t micro_steps = 0;
  int64_t micro_batch;  // Rows on each rank.
  int64_t grad_accum;
  int data_ranks;
  DType dtype;
  std::optional<bool> forced_boundary;  // If set, it replaces the counting of micro-batches.
  optim::LossScaler scaler;
  UpdateResult last_update;
};

}  // namespace shoal::engine
