#include "shoal/base/cores.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "shoal/base/cgroup.h"
#include "shoal/base/error.h"
#include "shoal/base/strings.h"

namespace shoal {
namespace {

int affinity_cores() {
  std::array<cpu_set_t, 8> mask{};  // 8,192 cores, the most that Linux can be built for.
  if (::sched_getaffinity(0, sizeof(mask), mask.data()) != 0) fail("cannot read the CPU set: ", errno_text());
  return CPU_COUNT_S(sizeof(mask), mask.data());
}

// Without a limit, version 2 says "max" and version 1 says -1.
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

int allowed_cores() {
  const double cores = affinity_cores();
  // Rounded down: threads that overrun the quota are all paused together.
  return static_cast<int>(std::clamp(cpu_quota().value_or(cores), 1.0, cores));
}

int threads_for_rank(const RankInfo& rank) {
  if (const std::optional<std::string> levels = environment("OMP_NUM_THREADS")) {
    return parse_variable("OMP_NUM_THREADS", levels->substr(0, levels->find(',')), 1);
  }
  return std::max(1, allowed_cores() / rank.local_size);
}

}  // namespace shoal
