#include "shoal/frontends/launch/topology.h"

#include <hwloc.h>
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>
#include <memory>

#include "shoal/core/affinity.h"
#include "shoal/core/cores.h"
#include "shoal/core/error.h"

namespace shoal::launch {
namespace {

// The node is only preferred, so that a full one spills over instead of having the rank killed. Containers
// may forbid the call, which matters little, because Linux allocates from the calling CPU's node by default.
void prefer_node(int node) {
  constexpr int kBits = sizeof(unsigned long) * CHAR_BIT;
  std::vector<unsigned long> mask(node / kBits + 2);
  mask[node / kBits] = 1UL << (node % kBits);
  ::syscall(SYS_set_mempolicy, MPOL_PREFERRED, mask.data(), mask.size() * kBits);
}

}  // namespace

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
