#pragma once

#include <limits>
#include <optional>
#include <string>

#include "shoal/training/memory/footprint.h"

namespace shoal::memory {

// What a job may take, in bytes. The host's memory and the disk are shared by the ranks of one host.
struct Room {
  static constexpr double kUnlimited = std::numeric_limits<double>::infinity();

  double host = kUnlimited;
  double device = kUnlimited;  // Of each rank.
  double disk = kUnlimited;
  fs::path swap_folder;  // Where a job that names none would swap.
  bool disk_is_memory = false;
};

// The free space where these settings swap, or else in `fallback`. Neither folder need exist yet.
Room room_on_disk(const config::OffloadSettings& offload, const fs::path& fallback);

// Nothing if it fits. Otherwise a phrase: "41.2 GiB of host memory for 2 ranks, and 22.9 GiB is available".
// `doubt` is as for Footprint::total, but the phrase never gives less than the plain estimate.
std::optional<std::string> find_shortage(const Footprint& footprint, const Job& job, const Room& room,
                                         double doubt);

// No run that fits should be refused, and none that is recommended should fail.
inline constexpr double kLeastLikely = 0.8;
inline constexpr double kMostLikely = 1.15;

// Sizes beyond any machine are cut to what an integer holds.
int64_t whole_bytes(double bytes);

}  // namespace shoal::memory
