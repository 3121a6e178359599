#pragma once

#include <cstdint>
#include <optional>

#include "shoal/core/file.h"

namespace shoal::config {

// Where values rest between uses. Without a GPU, the first two are the same memory.
enum class Tier { Device, Host, Disk };

struct Placement {
  Tier tier = Tier::Device;
  fs::path folder;  // Of the swap file.
  bool pinned = true;
};

struct DiskSettings {
  int parts_in_flight = 4;        // At least 3: one being read, one in use and one being written.
  int64_t block_bytes = 1 << 20;  // Of one request; a multiple of 4096.
  int queue_depth = 8;            // Requests under way at once.
};

// docs/offload.md describes the method. Steps are optimizer steps that were not skipped.
struct ZenFlowSettings {
  double important_share = 0.1;  // From 0 to 1.
  int64_t select_interval = 1;
  bool select_by_epoch = true;  // That interval counts epochs, not steps.
  bool strategy_given = false;
  int64_t steps_per_epoch = 0;             // 0 leaves it to the data.
  std::optional<int64_t> update_interval;  // Empty lets the gradients decide.
  double auto_ratio = 0.99;
  int64_t warm_up_steps = 0;
  bool overlap = false;
  bool offload_moments = false;  // Those of the important columns.
};

struct OffloadSettings {
  Placement optimizer;  // Gradient slices, masters and the optimizer's state.
  Placement weights;    // Weight slices; only at stage 3.
  double ratio = 1;     // The share of the optimizer's values that leaves the device.
  DiskSettings disk;
  bool speculate = false;  // SuperOffload. Only when the optimizer is offloaded, and never with ZenFlow.
  // Only with Adam or AdamW, the optimizer on the host, a ratio of 1, and the weights not on disk.
  std::optional<ZenFlowSettings> zenflow;
  std::optional<double> worker_core_share;  // For either one's background worker, if the config gives it.
};

}  // namespace shoal::config
