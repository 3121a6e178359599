#pragma once

#include "shoal/frontends/launch/binding.h"

namespace shoal::launch {

// Returns the calling thread's affinity mask.
Cpus allowed_cpus();

// Reads the topology of the `allowed` CPUs through hwloc, and the cgroup's quota.
Machine read_machine(const Cpus& allowed = allowed_cpus());

// Binds the calling thread, and every thread and process that it starts later.
void bind_to(const Placement& placement);

}  // namespace shoal::launch
