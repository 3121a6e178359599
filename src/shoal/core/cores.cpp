#include "shoal/core/cores.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>

#include "shoal/core/affinity.h"
#include "shoal/core/cgroup.h"
#include "shoal/core/error.h"
#include "shoal/core/strings.h"

namespace shoal {
namespace {

int affinity_cores(pid_t process) { return static_cast<int>(cores_of(process).size()); }

// The quota is rounded down, because the kernel pauses all threads of a cgroup that exceeds it.
int within_quota(double cores) {
  return std::max(1, static_cast<int>(std::min(cpu_quota().value_or(cores), cores)));
}

// When there is no limit, cgroup v2 writes "max" and v1 writes -1.
std::optional<double> quota_of_group(const fs::path& folder) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(folder / "cpu.max") >> quota >> period)) {
    std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
    std::ifstream(folder / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return quota / period;
}

}  // namespace

std::optional<double> cpu_quota(const fs::path& root) {
  std::optional<double> tightest;
  for (const fs::path& folder : cgroup_folders("cpu", root)) {
    const std::optional<double> quota = quota_of_group(folder);
    if (quota && (!tightest || *quota < *tightest)) tightest = quota;
  }
  return tightest;
}

int allowed_cores() { return within_quota(affinity_cores(0)); }

int cores_of_all_ranks() {
  // The parent is the launcher, whose own affinity is unrestricted. Under Slurm that may be the whole node.
  int cores = affinity_cores(::getppid());
  if (const std::optional<std::string> granted = environment("SLURM_CPUS_ON_NODE")) {
    cores = std::min(cores, parse_variable("SLURM_CPUS_ON_NODE", *granted, 1));
  }
  return within_quota(std::max(cores, affinity_cores(0)));
}

int64_t core_cache_bytes() { return std::max(0L, ::sysconf(_SC_LEVEL2_CACHE_SIZE)); }

int threads_for_rank(const RankInfo& rank) {
  if (const std::optional<std::string> levels = environment("OMP_NUM_THREADS")) {
    return parse_variable("OMP_NUM_THREADS", levels->substr(0, levels->find(',')), 1);
  }
  return std::clamp(cores_of_all_ranks() / rank.local_size, 1, allowed_cores());
}

}  // namespace shoal
