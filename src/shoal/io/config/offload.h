#pragma once

#include <cstdint>
#include <optional>

#include "shoal/core/file.h"

// The settings of ZeRO-Offload, ZeRO-Infinity (NVMe), SuperOffload and ZenFlow.
namespace shoal::config {

// Where tensors are kept between uses. Without a GPU, Device and Host are the same memory.
enum class Tier { Device, Host, Disk };

struct Placement {
  Tier tier = Tier::Device;
  fs::path folder;  // Holds the swap file, for Tier::Disk.
  bool pinned = true;
};

struct DiskSettings {
  int parts_in_flight = 4;        // buffer_count. At least 3, to read, compute and write at once.
  int64_t block_bytes = 1 << 20;  // aio.block_size: the size of one request, a multiple of 4096.
  int queue_depth = 8;            // aio.queue_depth: the number of concurrent requests.
};

// See docs/offload.md for the method. A step here is an optimizer step that was not skipped.
struct ZenFlowSettings {
  double important_share = 0.1;  // topk_ratio: the fraction of columns updated on every step.
  int64_t select_interval = 1;
  bool select_by_epoch = true;  // select_interval counts epochs instead of steps.
  bool strategy_given = false;
  int64_t steps_per_epoch = 0;             // 0 means that the data set decides.
  std::optional<int64_t> update_interval;  // Empty is "auto": the gradients decide.
  double auto_ratio = 0.99;
  int64_t warm_up_steps = 0;
  bool overlap = false;
  bool offload_moments = false;  // Offloads the Adam moments of the top-k columns too.
};

struct OffloadSettings {
  Placement optimizer;  // Gradient shards, fp32 master weights and optimizer state.
  Placement weights;    // Weight shards, at stage 3 only.
  double ratio = 1;     // The fraction of the optimizer's tensors that is offloaded.
  DiskSettings disk;
  bool speculate = false;  // SuperOffload. Needs an offloaded optimizer, and excludes ZenFlow.
  // Needs Adam or AdamW, the optimizer on the host, a ratio of 1, and weights that are not on disk.
  std::optional<ZenFlowSettings> zenflow;
  std::optional<double> worker_core_share;  // The fraction of cores for background optimizer updates.
};

}  // namespace shoal::config
