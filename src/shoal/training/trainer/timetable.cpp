#include "shoal/training/trainer/timetable.h"

#include <algorithm>

#include "shoal/core/error.h"
#include "shoal/core/parallel.h"
#include "shoal/training/trainer/recipe.h"

namespace shoal::trainer {

Timetable::Timetable(const TrainOptions& options, int64_t step, Position position, int64_t rows,
                     int64_t rows_per_step) {
  const auto [epoch, row] = position;
  const int64_t in_this_epoch = ceil_div(rows - row, rows_per_step),
                in_an_epoch = ceil_div(rows, rows_per_step);
  const int64_t in_all_epochs =
      epoch < options.epochs ? in_this_epoch + (options.epochs - epoch - 1) * in_an_epoch : 0;
  total_steps = options.steps.value_or(step + in_all_epochs);
  steps_left = total_steps - step;

  // The last step is saved too, unless the run has no checkpoints at all.
  saves_left = steps_left > 0 && (options.save_every.is_given() || options.resume) ? 1 : 0;
  if (saves_left == 0) return;
  if (const std::optional<int64_t> every = options.save_every.steps) {
    saves_left += (total_steps - 1) / *every - step / *every;
  } else if (options.save_every.each_epoch) {
    saves_left += ceil_div(std::max<int64_t>(steps_left - in_this_epoch, 0), in_an_epoch);
  }
}

Json describe_length(const TrainOptions& options) {
  return options.steps ? Json{{"steps", *options.steps}} : Json{{"epochs", options.epochs}};
}

void resume_length(const Json& saved, int64_t step, Position position, TrainOptions& options) {
  if (!options.steps && !is_given(options, "--epochs")) {
    options.epochs = saved.value("epochs", options.epochs);
    // A trial of a few steps that has reached its end goes on to the end of the epoch.
    if (saved.value("steps", int64_t{0}) > step) options.steps = saved["steps"].get<int64_t>();
    return;
  }
  const int64_t epochs_begun = position.epoch + (position.row > 0 ? 1 : 0);
  require(options.steps ? *options.steps >= step : options.epochs >= epochs_begun,
          "the checkpoint is of step ", step, ", in epoch ", epochs_begun, ", which is past ",
          options.steps ? "--steps " : "--epochs ", options.steps.value_or(options.epochs),
          ". That flag counts from the run's start; give a larger number, or --steps ", step,
          " to end the run there");
}

bool is_due(const Interval& every, int64_t step, Position position) {
  return every.steps ? step % *every.steps == 0 : every.each_epoch && position.row == 0;
}

}  // namespace shoal::trainer
