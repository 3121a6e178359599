#include "shoal/core/affinity.h"

#include <sched.h>

#include <algorithm>
#include <array>
#include <fstream>

#include "shoal/core/error.h"
#include "shoal/core/file.h"

namespace shoal {
namespace {

using Mask = std::array<cpu_set_t, 8>;  // 8,192 cores, the most that Linux can be built for.

int first_sibling(int core) {
  int first = core;
  std::ifstream(concat("/sys/devices/system/cpu/cpu", core, "/topology/thread_siblings_list")) >> first;
  return first;
}

bool bind(pid_t thread, std::span<const int> cores) {
  Mask mask{};
  for (const int core : cores) CPU_SET_S(core, sizeof(mask), mask.data());
  return ::sched_setaffinity(thread, sizeof(mask), mask.data()) == 0;
}

}  // namespace

std::vector<int> cores_of(pid_t thread) {
  Mask mask{};
  ::sched_getaffinity(thread, sizeof(mask), mask.data());
  std::vector<int> cores;
  for (int core = 0; core < static_cast<int>(8 * sizeof(mask)); ++core) {
    if (CPU_ISSET_S(core, sizeof(mask), mask.data())) cores.push_back(core);
  }
  return cores;
}

std::vector<int> with_siblings_together(std::vector<int> cores) {
  std::vector<std::pair<int, int>> keyed;
  keyed.reserve(cores.size());
  for (const int core : cores) keyed.emplace_back(first_sibling(core), core);
  std::ranges::sort(keyed);
  std::ranges::transform(keyed, cores.begin(), &std::pair<int, int>::second);
  return cores;
}

bool bind_this_thread(std::span<const int> cores) { return bind(0, cores); }

void bind_all_threads(std::span<const int> cores) {
  std::error_code no_proc;
  for (const fs::directory_entry& task : fs::directory_iterator("/proc/self/task", no_proc)) {
    bind(std::stoi(task.path().filename()), cores);
  }
}

}  // namespace shoal
