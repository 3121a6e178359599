#pragma once

#include <optional>
#include <set>
#include <string_view>
#include <vector>

// Decides which CPUs each rank of a host gets, and binds it to them.
namespace shoal::launch {

// A set of logical CPUs, numbered as Linux does.
using Cpus = std::set<int>;

inline constexpr int kMaxCpus = 8192;  // The most that Linux can be built for.

struct Core {
  Cpus cpus;
  int node = 0;  // The NUMA node.
};

struct Machine {
  std::vector<Core> cores;      // Only usable CPUs. Cores that share a cache or node are adjacent.
  std::optional<double> quota;  // The cgroup's quota, in CPUs.
};

struct Placement {
  Cpus cpus;
  std::optional<int> node;  // The NUMA node to allocate from, if all its CPUs are on one.
  int threads = 1;
};

// Parses --bind_core_list, such as "0-27,32-59".
Cpus parse_core_list(std::string_view text);

// Keeps only the listed CPUs. Throws an InputError if the machine lacks one of them.
Machine restricted_to(const Cpus& listed, Machine machine);

int count_nodes(const Machine& machine);

// Gives each rank a contiguous range of physical cores and one thread for each, which leaves the hyperthreads
// to its background threads. With more ranks than cores, logical CPUs are divided instead, and with more
// ranks than those, all ranks share all. A quota reduces the threads but not the CPUs, or every job on a
// large host would crowd onto its first cores.
std::vector<Placement> place_ranks(const Machine& machine, int ranks);

// Returns the calling thread's affinity mask.
Cpus allowed_cpus();

// Reads the topology of the `allowed` CPUs through hwloc, and the cgroup's quota.
Machine read_machine(const Cpus& allowed = allowed_cpus());

// Binds the calling thread, and every thread and process that it starts later.
void bind_to(const Placement& placement);

}  // namespace shoal::launch
