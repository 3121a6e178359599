#include "shoal/training/optim/schedule.h"

#include <vector>

#include "support/scratch.h"

// The expected values were printed by DeepSpeed 0.20.3 and transformers 5.27.1, for an optimizer with a rate
// of 2.

namespace shoal::optim {
namespace {

using config::ScheduleKind;
using config::ScheduleSettings;
using config::WarmupType;
using ::testing::HasSubstr;

constexpr config::OptimizerSettings kOptimizer{.lr = 2, .muon_lr = 20};

constexpr ScheduleSettings kOneCycle{.kind = ScheduleKind::OneCycle,
                                     .min_lr = 1,
                                     .max_lr = 3,
                                     .cycle = {.first_steps = 4,
                                               .second_steps = 3,
                                               .decay_steps = 2,
                                               .decay_lr_rate = 0.5,
                                               .decay_momentum_rate = 0.01}};

// Checks a run of as many steps as there are rates, and that Muon's rate keeps its ratio throughout.
void expect_rates(const ScheduleSettings& settings, const std::vector<double>& rates) {
  const Schedule schedule(settings, kOptimizer, std::ssize(rates));
  for (int64_t step = 0; step < std::ssize(rates); ++step) {
    EXPECT_NEAR(schedule.at(step).lr, rates[step], 1e-8) << "step " << step;
    EXPECT_NEAR(schedule.at(step).muon_lr, 10 * rates[step], 1e-7) << "step " << step;
  }
}

TEST(Schedule, WarmupLr) {
  expect_rates({.kind = ScheduleKind::Warmup, .warmup_steps = 4, .min_lr = 0.5},
               {0.5, 0.5, 1.25, 1.68872188, 2, 2, 2});
  expect_rates(
      {.kind = ScheduleKind::Warmup, .warmup_steps = 4, .warmup_type = WarmupType::Linear, .max_lr = 1},
      {0, 0, 0.25, 0.5, 0.75, 1, 1});
}

TEST(Schedule, WarmupDecayLr) {
  expect_rates(
      {.kind = ScheduleKind::WarmupDecay, .total_steps = 7, .warmup_steps = 3, .min_lr = 0.5, .max_lr = 3},
      {0.5, 0.5, 2.07732438, 3, 3, 2.375, 1.75, 1.125, 0.5, 0.5});
}

TEST(Schedule, WarmupCosineLr) {
  expect_rates({.kind = ScheduleKind::WarmupCosine,
                .total_steps = 7,
                .warmup_steps = 3,
                .warmup_min_ratio = 0.25,
                .cos_min_ratio = 0.125},
               {0, 0.5, 1.44639463, 2, 1.74371843, 1.125, 0.506281566, 0.25, 0.25});
}

TEST(Schedule, AWarmupOfOneOrOfAutoIsDeepSpeedsShortest) {
  expect_rates({.kind = ScheduleKind::WarmupDecay, .warmup_steps = 1}, {0, 0, 2, 2, 1.5, 1});
  expect_rates({.kind = ScheduleKind::WarmupDecay}, {0, 0, 2, 2, 1.5, 1});
}

// DeepSpeed refuses this, so the values come from the formulas.
TEST(Schedule, AWarmupOfZeroStartsAtThePeak) {
  expect_rates({.kind = ScheduleKind::Warmup, .warmup_steps = 0}, {2, 2, 2});
  expect_rates({.kind = ScheduleKind::WarmupDecay, .warmup_steps = 0}, {2, 2, 1.5, 1});
  expect_rates({.kind = ScheduleKind::WarmupCosine, .warmup_steps = 0, .cos_min_ratio = 0}, {2, 1.5, 0.5});
}

TEST(Schedule, OneCycle) {
  expect_rates(kOneCycle, {1, 1.5, 2, 2.5, 3, 2.33333333, 1.66666667, 1, 0.8, 0.666666667, 0.571428571});
  ScheduleSettings stairs = kOneCycle;
  stairs.cycle = {.first_steps = 5, .second_steps = 5, .first_stairs = 2, .second_stairs = 3};
  expect_rates(stairs, {1, 1, 1, 2, 2, 3, 2.33333333, 1.66666667, 1.66666667, 1, 1, 1});
}

TEST(Schedule, OneCycleMovesTheBetas) {
  const std::vector betas = {0.8,         0.875, 0.85,   0.825, 0.8,   0.833333333,
                             0.866666667, 0.9,   0.9045, 0.909, 0.9135};
  const Schedule schedule(kOneCycle, kOptimizer, std::ssize(betas));
  for (int64_t step = 0; step < std::ssize(betas); ++step) {
    EXPECT_NEAR(schedule.at(step).beta1, betas[step], 1e-8) << "step " << step;
    EXPECT_EQ(schedule.at(step).beta2, 0.99);
  }
  EXPECT_THAT([] { Schedule(kOneCycle, kOptimizer, 100); }, testing::is_rejected_with("decay_mom_rate"));

  ScheduleSettings fixed = kOneCycle;
  fixed.cycle.cycle_momentum = false;
  EXPECT_THAT(Schedule(fixed, kOptimizer, 100).at(4), ::testing::FieldsAre(3, 30, 0.9, 0.999));
}

TEST(Schedule, LrRangeTest) {
  ScheduleSettings settings{
      .kind = ScheduleKind::RangeTest, .min_lr = 1, .range_test = {.step_size = 2, .step_rate = 3}};
  expect_rates(settings, {1, 2.5, 4, 5.5, 7});
  settings.range_test.staircase = true;
  expect_rates(settings, {1, 1, 4, 4, 7});
}

TEST(Schedule, TransformersRoundsTheWarmupUp) {
  expect_rates({}, {2, 2});
  expect_rates({.warmup_ratio = 0.3}, {0, 0.666666667, 1.33333333, 2, 2, 2, 2});
  expect_rates({.kind = ScheduleKind::Linear, .warmup_ratio = 0.3},
               {0, 0.666666667, 1.33333333, 2, 1.5, 1, 0.5});
  expect_rates({.kind = ScheduleKind::Cosine, .warmup_ratio = 0.3},
               {0, 0.666666667, 1.33333333, 2, 1.70710678, 1, 0.292893219});
}

TEST(Schedule, MuonKeepsItsRateWhenAdamsIsZero) {
  const Schedule schedule({.kind = ScheduleKind::Warmup, .warmup_steps = 2}, {.lr = 0, .muon_lr = 20}, 5);
  EXPECT_EQ(schedule.at(4).lr, 0);
  EXPECT_EQ(schedule.at(4).muon_lr, 20);
}

TEST(Schedule, WarnsWhenItDoesNotFitTheRun) {
  const auto log_for = [](int64_t run_steps) {
    ::testing::internal::CaptureStderr();
    Schedule({.kind = ScheduleKind::WarmupDecay, .total_steps = 20, .warmup_steps = 10}, kOptimizer,
             run_steps)
        .at(0);
    return ::testing::internal::GetCapturedStderr();
  };
  EXPECT_THAT(log_for(10), HasSubstr("inside a warm-up of 10"));
  EXPECT_THAT(log_for(21), HasSubstr("total_num_steps is 20"));
  EXPECT_EQ(log_for(0) + log_for(11) + log_for(20), "");
}

}  // namespace
}  // namespace shoal::optim
