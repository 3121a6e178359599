#pragma once

#include <optional>
#include <set>
#include <string_view>
#include <vector>

// Which CPUs each rank of a host gets. Integers only: topology.h reads and applies them.
namespace shoal::launch {

// Hardware threads, by the numbers that Linux gives them.
using Cpus = std::set<int>;

inline constexpr int kMaxCpus = 8192;  // The most that Linux can be built for.

struct Core {
  Cpus cpus;
  int node = 0;  // NUMA.
};

struct Machine {
  std::vector<Core> cores;  // Only the CPUs that may be used. Cores that share a cache or node are adjacent.
  std::optional<double> quota;  // In CPUs.
};

struct Placement {
  Cpus cpus;
  std::optional<int> node;  // For its memory, if all its CPUs are on one.
  int threads = 1;
};

// From --bind_core_list, such as "0-27,32-59".
Cpus parse_core_list(std::string_view text);

// The machine without its other CPUs. A listed one that it lacks is an InputError.
Machine restricted_to(const Cpus& listed, Machine machine);

int count_nodes(const Machine& machine);

// Each rank gets a run of whole cores, and a thread for each; their sibling CPUs are left to its background
// threads. With more ranks than cores it gets CPUs, and with more than those all ranks share all. A quota
// cuts the threads and not the CPUs, or every job on a large host would crowd onto its first cores.
std::vector<Placement> place_ranks(const Machine& machine, int ranks);

}  // namespace shoal::launch
