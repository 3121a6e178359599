#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "shoal/core/dtype.h"
#include "shoal/core/file.h"
#include "shoal/io/config/offload.h"
#include "shoal/io/config/optimizers.h"
#include "shoal/io/config/partition.h"

namespace shoal::config {

// The first three are transformers' schedules, and the rest DeepSpeed's.
enum class ScheduleKind { Constant, Linear, Cosine, Warmup, WarmupDecay, WarmupCosine, OneCycle, RangeTest };

enum class WarmupType { Log, Linear };

struct OneCycleSettings {
  int64_t first_steps = 2000;
  int64_t second_steps = 2000;
  int64_t first_stairs = 0;  // 0 gives a smooth slope.
  int64_t second_stairs = 0;
  int64_t decay_steps = 0;  // 0 turns off the decay after the cycle.
  double decay_lr_rate = 0;
  bool cycle_momentum = true;
  double min_momentum = 0.8;
  double max_momentum = 0.9;
  double decay_momentum_rate = 0;
};

struct RangeTestSettings {
  int64_t step_size = 2000;
  double step_rate = 1;
  bool staircase = false;
};

// The learning-rate schedule. Its rates replace OptimizerSettings::lr, and muon_lr scales in proportion.
struct ScheduleSettings {
  ScheduleKind kind = ScheduleKind::Constant;
  std::optional<int64_t> total_steps;   // Empty means the length of the run.
  std::optional<int64_t> warmup_steps;  // Empty means warmup_ratio of the total, rounded up.
  double warmup_ratio = 0;
  WarmupType warmup_type = WarmupType::Log;
  double min_lr = 0;             // The first rate of Warmup, WarmupDecay, OneCycle and RangeTest.
  std::optional<double> max_lr;  // Their peak, if they have one. Empty means the optimizer's rate.
  double warmup_min_ratio = 0;   // WarmupCosine's first and last rate, as fractions of the peak.
  double cos_min_ratio = 1e-4;
  OneCycleSettings cycle;
  RangeTestSettings range_test;
};

// fp16 loss scaling. The default is no scaling, as for fp32 and bf16.
struct LossScaleSettings {
  bool dynamic = false;
  double initial_scale = 1;
  double min_scale = 1;
  int64_t window = 1000;   // Steps without overflow before the scale doubles.
  int64_t hysteresis = 2;  // Overflows before the first halving.
  bool consecutive_hysteresis = false;
};

struct MonitorSettings {
  bool enabled = false;
  fs::path output_path;  // Empty means the run's output folder.
  std::string job_name = "DeepSpeedJobName";
};

// The validated settings of a training run, which resolve_settings makes from the ds_config and the flags.
struct TrainSettings {
  int zero_stage = 2;
  int tensor_parallel = 1;  // Divides the number of ranks.
  PartitionRules partition;
  DType dtype = DType::Bf16;
  int64_t micro_batch = 1;
  int64_t grad_accum = 1;
  bool global_batch_given = false;  // train_batch_size was set, so it does not follow the rank count.
  double max_grad_norm = 1;         // 0 turns clipping off.
  OptimizerSettings optimizer;
  ScheduleSettings schedule;
  LossScaleSettings loss_scale;
  OffloadSettings offload;
  MonitorSettings tensorboard;
  MonitorSettings csv_monitor;
  bool wall_clock_breakdown = false;
  int64_t steps_per_print = 0;  // 0 when the config gives none.
  bool prefetch = true;
};

}  // namespace shoal::config
