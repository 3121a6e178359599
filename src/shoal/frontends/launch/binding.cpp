#include "shoal/frontends/launch/binding.h"

#include <hwloc.h>
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <memory>
#include <span>

#include "shoal/core/error.h"
#include "shoal/core/resources.h"
#include "shoal/frontends/launch/text.h"

namespace shoal::launch {
namespace {

std::vector<Core> one_cpu_each(const std::vector<Core>& cores) {
  std::vector<Core> single;
  for (const Core& core : cores) {
    for (const int cpu : core.cpus) single.push_back({{cpu}, core.node});
  }
  return single;
}

Placement placement_on(std::span<const Core> cores, int threads) {
  Placement placement{.node = cores.front().node, .threads = threads};
  for (const Core& core : cores) {
    placement.cpus.insert(core.cpus.begin(), core.cpus.end());
    if (core.node != cores.front().node) placement.node.reset();
  }
  return placement;
}

// The node is only preferred, so that a full one spills over instead of having the rank killed. Containers
// may forbid the call, which matters little, because Linux allocates from the calling CPU's node by default.
void prefer_node(int node) {
  constexpr int kBits = sizeof(unsigned long) * CHAR_BIT;
  std::vector<unsigned long> mask(node / kBits + 2);
  mask[node / kBits] = 1UL << (node % kBits);
  ::syscall(SYS_set_mempolicy, MPOL_PREFERRED, mask.data(), mask.size() * kBits);
}

}  // namespace

Cpus parse_core_list(std::string_view text) {
  Cpus cpus;
  for (const std::string_view range : split(text, ',')) {
    const std::vector<std::string_view> ends = split(range, '-');
    const std::optional<int> first = whole_number(ends.front());
    const std::optional<int> last = whole_number(ends.back());
    require(ends.size() <= 2 && first && last && *first <= *last && *last < kMaxCpus,
            "--bind_core_list has \"", range, "\"; write CPU numbers and rising ranges, as in 0-27,32-59");
    for (int cpu = *first; cpu <= *last; ++cpu) {
      require(cpus.insert(cpu).second, "--bind_core_list has CPU ", cpu, " twice");
    }
  }
  return cpus;
}

Machine restricted_to(const Cpus& listed, Machine machine) {
  Cpus missing = listed;
  for (Core& core : machine.cores) std::erase_if(core.cpus, [&](int cpu) { return missing.erase(cpu) == 0; });
  if (!missing.empty()) {
    reject("--bind_core_list has CPU ", *missing.begin(),
           ", which this process may not use; `taskset -cp $$` lists those that it may");
  }
  std::erase_if(machine.cores, [](const Core& core) { return core.cpus.empty(); });
  return machine;
}

int count_nodes(const Machine& machine) {
  std::set<int> nodes;
  for (const Core& core : machine.cores) nodes.insert(core.node);
  return std::ssize(nodes);
}

std::vector<Placement> place_ranks(const Machine& machine, int ranks) {
  const int cores = std::ssize(machine.cores);
  // All ranks get the same number of threads, because they wait for the slowest.
  const int threads =
      std::max(1, static_cast<int>(std::min<double>(cores, machine.quota.value_or(cores))) / ranks);
  const std::vector<Core> units = ranks <= cores ? machine.cores : one_cpu_each(machine.cores);
  const int count = std::ssize(units);
  std::vector<Placement> placements(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    // Spreading the remainder keeps each rank within a node, if the ranks divide evenly among equal nodes.
    const int begin = ranks <= count ? rank * count / ranks : 0;
    const int end = ranks <= count ? (rank + 1) * count / ranks : count;
    placements[rank] = placement_on(std::span(units).subspan(begin, end - begin), threads);
  }
  return placements;
}

Cpus allowed_cpus() {
  const std::vector<int> cpus = cores_of(0);
  return {cpus.begin(), cpus.end()};
}

Machine read_machine(const Cpus& allowed) {
  constexpr std::string_view kAdvice = "; SHOAL_BIND=off starts ranks without it";
  hwloc_topology_t topology = nullptr;
  if (::hwloc_topology_init(&topology) != 0) fail("cannot start hwloc: ", errno_text(), kAdvice);
  const std::unique_ptr<hwloc_topology, void (*)(hwloc_topology_t)> owner(topology, ::hwloc_topology_destroy);
  if (::hwloc_topology_load(topology) != 0) fail("hwloc cannot read this host: ", errno_text(), kAdvice);

  Machine machine{.quota = cpu_quota()};
  hwloc_obj_t last_core = nullptr;
  for (hwloc_obj_t cpu = nullptr;
       (cpu = ::hwloc_get_next_obj_by_type(topology, HWLOC_OBJ_PU, cpu)) != nullptr;) {
    if (!allowed.contains(cpu->os_index)) continue;
    hwloc_obj_t core = ::hwloc_get_ancestor_obj_by_type(topology, HWLOC_OBJ_CORE, cpu);
    if (core == nullptr || core != last_core) {
      machine.cores.push_back({.node = std::max(0, ::hwloc_bitmap_first(cpu->nodeset))});
    }
    machine.cores.back().cpus.insert(cpu->os_index);
    last_core = core;
  }
  ensure(!machine.cores.empty(), "hwloc knows none of this process's CPUs", kAdvice);
  return machine;
}

void bind_to(const Placement& placement) {
  if (!bind_this_thread(std::vector(placement.cpus.begin(), placement.cpus.end()))) {
    fail("cannot bind to CPUs: ", errno_text(), "; SHOAL_BIND=off starts ranks unbound");
  }
  if (placement.node) prefer_node(*placement.node);
}

}  // namespace shoal::launch
