#pragma once

#include <limits>
#include <optional>
#include <string>

#include "shoal/training/memory/footprint.h"

namespace shoal::memory {

// The memory that a job may use, in bytes. The host's memory and the disk are shared by the ranks of one
// host.
struct Room {
  static constexpr double kUnlimited = std::numeric_limits<double>::infinity();

  double host = kUnlimited;
  double device = kUnlimited;  // For each rank.
  double disk = kUnlimited;
  fs::path swap_folder;         // The default for a job that has no nvme_path.
  bool disk_is_memory = false;  // The swap folder is on a tmpfs.
};

// The free space where these settings swap, or else in `fallback`. Neither folder need exist yet.
Room room_on_disk(const config::OffloadSettings& offload, const fs::path& fallback);

// Returns nothing if the job fits, and else a phrase such as "41.2 GiB of host memory for 2 ranks, and 22.9
// GiB is available". `margin` is as in Footprint::total, but the phrase never shows less than the plain
// estimate.
std::optional<std::string> find_shortage(const Footprint& footprint, const Job& job, const Room& room,
                                         double margin);

// The margins for refusing a run, which must not hit one that fits, and for recommending one, which must not
// fail.
inline constexpr double kLeastLikely = 0.8;
inline constexpr double kMostLikely = 1.15;

// Converts to an integer, and clamps sizes that would overflow it.
int64_t whole_bytes(double bytes);

}  // namespace shoal::memory
