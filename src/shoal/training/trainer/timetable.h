#pragma once

#include "shoal/core/json.h"
#include "shoal/training/trainer/options.h"
#include "shoal/training/trainer/progress.h"

namespace shoal::trainer {

// What is left of a run that has come to `progress`.
struct Timetable {
  Timetable(const TrainOptions& options, const Progress& progress, int64_t rows, int64_t rows_per_step);

  int64_t total_steps;  // From the run's start.
  int64_t steps_left;
  int64_t saves_left;  // The checkpoints that the flags ask for.
};

// The run's --steps or --epochs, for a checkpoint to keep.
Json describe_length(const TrainOptions& options);

// A resumed run keeps the `saved` length unless the user gives another. An InputError if that one ends before
// the checkpoint.
void resume_length(const Json& saved, const Progress& progress, TrainOptions& options);

// After a step.
bool is_due(const Interval& every, const Progress& progress);

}  // namespace shoal::trainer
