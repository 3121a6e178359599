#include "shoal/training/optim/schedule.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "shoal/core/log.h"

namespace shoal::optim {
namespace {

using config::OneCycleSettings;
using config::ScheduleKind;

double fraction(int64_t part, int64_t whole) {
  return static_cast<double>(part) / static_cast<double>(std::max<int64_t>(1, whole));
}

// From 1 down to 0 as `progress` goes from 0 to 1.
double half_cosine(double progress) { return (1 + std::cos(std::numbers::pi * std::min(1.0, progress))) / 2; }

int64_t warmup_length(const config::ScheduleSettings& settings, int64_t run_steps) {
  const auto by_ratio = static_cast<int64_t>(std::ceil(run_steps * settings.warmup_ratio));
  const bool is_from_deepspeed = settings.kind == ScheduleKind::Warmup ||
                                 settings.kind == ScheduleKind::WarmupDecay ||
                                 settings.kind == ScheduleKind::WarmupCosine;
  const int64_t steps = settings.warmup_steps.value_or(by_ratio);
  // DeepSpeed's shortest warm-up is 2 steps. It refuses an explicit 0, which here means none.
  return is_from_deepspeed && settings.warmup_steps != 0 ? std::max<int64_t>(2, steps) : steps;
}

// From 0 up to 1 and back over the cycle, and 0 afterwards.
double cycle_height(const OneCycleSettings& cycle, int64_t step) {
  const int64_t length = cycle.first_steps + cycle.second_steps;
  if (step >= length) return 0;
  const bool rising = step <= cycle.first_steps;
  const auto distance = static_cast<double>(rising ? step : length - step);
  const auto steps = static_cast<double>(rising ? cycle.first_steps : cycle.second_steps);
  const auto stairs = static_cast<double>(rising ? cycle.first_stairs : cycle.second_stairs);
  return stairs > 0 ? std::floor(distance * stairs / steps) / stairs : distance / steps;
}

// How many decay intervals have passed since the cycle ended.
double cycle_decay(const OneCycleSettings& cycle, int64_t step) {
  const int64_t after = step - cycle.first_steps - cycle.second_steps;
  return after > 0 && cycle.decay_steps > 0 ? fraction(after, cycle.decay_steps) : 0;
}

double range_test_factor(const config::RangeTestSettings& test, int64_t step) {
  const double intervals = fraction(step, test.step_size);
  return 1 + test.step_rate * (test.staircase ? std::floor(intervals) : intervals);
}

}  // namespace

Schedule::Schedule(const config::ScheduleSettings& settings, const config::OptimizerSettings& optimizer,
                   int64_t total_steps)
    : settings_(settings),
      base_{optimizer.lr, optimizer.muon_lr, optimizer.beta1, optimizer.beta2},
      total_steps_(settings.total_steps.value_or(total_steps)),
      warmup_steps_(warmup_length(settings, total_steps)) {
  if (total_steps == 0) return;
  if (total_steps <= warmup_steps_) {
    log_warning("the run's ", total_steps, " steps end inside a warm-up of ", warmup_steps_,
                ", so the rate stays below its peak");
  } else if (total_steps > total_steps_) {
    log_warning("the run has ", total_steps, " steps, but the schedule's total_num_steps is ", total_steps_,
                "; the rest run at its lowest rate");
  }
  require(at(total_steps - 1).beta1 < 1, "scheduler.params.decay_mom_rate takes the first beta to 1 within ",
          total_steps, " steps; lower it");
}

Schedule::Values Schedule::at(int64_t steps_applied) const {
  Values values = base_;
  values.lr = rate(steps_applied, base_.lr, 1);
  values.muon_lr = rate(steps_applied, base_.muon_lr, base_.lr > 0 ? base_.muon_lr / base_.lr : 1);
  const OneCycleSettings& cycle = settings_.cycle;
  if (settings_.kind == ScheduleKind::OneCycle && cycle.cycle_momentum) {
    const double dip = (cycle.max_momentum - cycle.min_momentum) * cycle_height(cycle, steps_applied);
    const double growth = 1 + cycle.decay_momentum_rate * cycle_decay(cycle, steps_applied);
    // DeepSpeed starts at the minimum, then jumps to the curve.
    values.beta1 = steps_applied == 0 ? cycle.min_momentum : (cycle.max_momentum - dip) * growth;
    values.beta2 = 0.99;
  }
  return values;
}

// Returns the scheduled rate of parameters whose base rate is `optimizer_rate`. The settings' bounds are
// multiplied by `scale`, which adapts them to Muon's rate.
double Schedule::rate(int64_t step, double optimizer_rate, double scale) const {
  const double low = settings_.min_lr * scale;
  const double high = settings_.max_lr ? *settings_.max_lr * scale : optimizer_rate;
  // DeepSpeed's counter is -1 during the first step, so a warm-up spends two steps at its minimum.
  const int64_t counter = step - 1;
  switch (settings_.kind) {
    case ScheduleKind::Warmup:
    case ScheduleKind::WarmupDecay:
      return low + (high - low) * warmup_factor(counter);
    case ScheduleKind::WarmupCosine:
      return optimizer_rate * warmup_cosine_factor(counter);
    case ScheduleKind::OneCycle:
      return (low + (high - low) * cycle_height(settings_.cycle, step)) /
             (1 + settings_.cycle.decay_lr_rate * cycle_decay(settings_.cycle, step));
    case ScheduleKind::RangeTest:
      return low * range_test_factor(settings_.range_test, step);
    default:
      return optimizer_rate * transformers_factor(step);
  }
}

double Schedule::transformers_factor(int64_t step) const {
  if (is_warming(step)) return fraction(step, warmup_steps_);
  const int64_t span = total_steps_ - warmup_steps_;
  if (settings_.kind == ScheduleKind::Linear) return std::max(0.0, fraction(total_steps_ - step, span));
  if (settings_.kind == ScheduleKind::Cosine) return half_cosine(fraction(step - warmup_steps_, span));
  return 1;
}

double Schedule::warmup_factor(int64_t counter) const {
  if (is_warming(counter)) {
    if (counter < 0) return 0;
    if (settings_.warmup_type == config::WarmupType::Linear) return fraction(counter, warmup_steps_);
    return 1 / std::log(warmup_steps_) * std::log(counter + 1);
  }
  if (settings_.kind != ScheduleKind::WarmupDecay) return 1;
  return std::clamp(fraction(total_steps_ - counter, total_steps_ - warmup_steps_), 0.0, 1.0);
}

double Schedule::warmup_cosine_factor(int64_t counter) const {
  if (is_warming(counter)) {
    const double start = settings_.warmup_min_ratio;
    return counter < 0 ? 0 : start + (1 - start) * warmup_factor(counter);
  }
  const double end = settings_.cos_min_ratio;
  return end + (1 - end) * half_cosine(fraction(counter - warmup_steps_ + 1, total_steps_ - warmup_steps_));
}

}  // namespace shoal::optim
