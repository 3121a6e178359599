#pragma once

#include <optional>

#include "shoal/core/file.h"
#include "shoal/core/rank_environment.h"

namespace shoal {

// Returns how many cores this process may keep busy, given its affinity mask and its cgroup's CPU quota.
int allowed_cores();

// Returns that number for all of this host's ranks together. It is larger if each is bound to its own cores.
int cores_of_all_ranks();

// Returns OMP_NUM_THREADS if it is set, and otherwise the rank's share of the cores, which is at least 1.
int threads_for_rank(const RankInfo& rank);

// Returns the size of one core's L2 cache, or 0 if the system does not report it.
int64_t core_cache_bytes();

// Returns the lowest CPU quota, in cores, among this process's cgroup_folders().
std::optional<double> cpu_quota(const fs::path& root = "/");

}  // namespace shoal
