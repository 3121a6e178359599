#pragma once

#include "shoal/core/json.h"
#include "shoal/io/data/order.h"
#include "shoal/training/optim/loss_scale.h"

namespace shoal::trainer {

// How far a run has come. With the weights and the optimizer's state, it is all that the next step depends
// on: the schedule and every random number are functions of it.
struct Progress {
  int64_t step = 0;           // Skipped ones included.
  int64_t applied_steps = 0;  // What the schedule counts.
  int64_t samples = 0;
  data::BatchOrder::Position position;
  optim::LossScaler::State loss_scale;
};

Json to_json(const Progress& progress);
Progress progress_from_json(const Json& json);

}  // namespace shoal::trainer
