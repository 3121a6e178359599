#pragma once

#include <optional>

#include "shoal/core/file.h"
#include "shoal/core/rank_environment.h"

namespace shoal {

// The cores that this process may keep busy, given its affinity mask and its container's quota.
int allowed_cores();

// The same for this host's ranks together. That is more where the launcher has bound each to a part.
int cores_of_all_ranks();

// The rank's share of those, at least 1. OMP_NUM_THREADS wins if it is set.
int threads_for_rank(const RankInfo& rank);

// The size of a core's L2 cache, or 0 if the system does not say.
int64_t core_cache_bytes();

// The tightest CPU quota on this process's cgroup (v1 or v2) and those above it, in cores. /proc and /sys are
// looked for under `root`.
std::optional<double> cpu_quota(const fs::path& root = "/");

}  // namespace shoal
