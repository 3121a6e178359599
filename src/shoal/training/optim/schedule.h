#pragma once

#include <cstdint>

#include "shoal/io/config/settings.h"

namespace shoal::optim {

// A learning-rate schedule, one of transformers' or DeepSpeed's. It has no state, so a resumed run needs only
// its step count.
class Schedule {
 public:
  struct Values {
    double lr;
    double muon_lr;
    double beta1;
    double beta2;
  };

  // `total_steps` is the run's length. It is used for any length that the settings do not give.
  Schedule(const config::ScheduleSettings& settings, const config::OptimizerSettings& optimizer,
           int64_t total_steps);

  // `steps_applied` is 0 for the first step, and does not count skipped steps.
  Values at(int64_t steps_applied) const;

 private:
  double rate(int64_t step, double optimizer_rate, double scale) const;
  double transformers_factor(int64_t step) const;
  double warmup_factor(int64_t counter) const;
  double warmup_cosine_factor(int64_t counter) const;
  bool is_warming(int64_t counter) const { return warmup_steps_ > 0 && counter < warmup_steps_; }

  config::ScheduleSettings settings_;
  Values base_;
  int64_t total_steps_;
  int64_t warmup_steps_;
};

}  // namespace shoal::optim
