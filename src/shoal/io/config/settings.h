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
  int64_t first_stairs = 0;  // 0 is a smooth slope.
  int64_t second_stairs = 0;
  int64_t decay_steps = 0;  // 0 is no decay after the cycle.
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

// Rates are those of OptimizerSettings::lr. Muon's rate follows in proportion.
struct ScheduleSettings {
  ScheduleKind kind = ScheduleKind::Constant;
  std::optional<int64_t> total_steps;   // Empty is the run's length.
  std::optional<int64_t> warmup_steps;  // Empty is warmup_ratio of the total, rounded up.
  double warmup_ratio = 0;
  WarmupType warmup_type = WarmupType::Log;
  double min_lr = 0;             // Where Warmup, WarmupDecay, OneCycle and RangeTest start.
  std::optional<double> max_lr;  // The peak of the first three of those. Empty is the optimizer's rate.
  double warmup_min_ratio = 0;   // WarmupCosine's start and end, as shares of the optimizer's rate.
  double cos_min_ratio = 1e-4;
  OneCycleSettings cycle;
  RangeTestSettings range_test;
};

// The default is no scaling, which is what fp32 and bf16 get.
struct LossScaleSettings {
  bool dynamic = false;
  double initial_scale = 1;
  double min_scale = 1;
  int64_t window = 1000;   // Clean steps between doublings.
  int64_t hysteresis = 2;  // Overflows before the first halving.
  bool consecutive_hysteresis = false;
};

struct MonitorSettings {
  bool enabled = false;
  fs::path output_path;  // Empty is the run's output folder.
  std::string job_name = "DeepSpeedJobName";
};

// What the config file, the flags and the defaults come to. Every value has been checked.
struct TrainSettings {
  int zero_stage = 2;
  int tensor_parallel = 1;  // Divides the number of ranks.
  PartitionRules partition;
  DType dtype = DType::Bf16;
  int64_t micro_batch = 1;
  int64_t grad_accum = 1;
  bool global_batch_given = false;  // By train_batch_size, rather than derived from the rank count.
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
