#pragma once

#include "shoal/core/json.h"
#include "shoal/io/data/order.h"
#include "shoal/training/trainer/options.h"

namespace shoal::trainer {

using Position = data::BatchOrder::Position;

// What is left of a run that has taken `step` steps and reached `position` in its data.
struct Timetable {
  Timetable(const TrainOptions& options, int64_t step, Position position, int64_t rows,
            int64_t rows_per_step);

  int64_t total_steps;  // From the run's start.
  int64_t steps_left;
  int64_t saves_left;  // The checkpoints that the flags ask for.
};

// Returns the run's --steps or --epochs, for the manifest.
Json describe_length(const TrainOptions& options);

// A resumed run keeps the `saved` length unless the user gives another. Throws an InputError if the given
// length ends before the checkpoint.
void resume_length(const Json& saved, int64_t step, Position position, TrainOptions& options);

// Whether the step that has just ended completes an interval.
bool is_due(const Interval& every, int64_t step, Position position);

}  // namespace shoal::trainer
