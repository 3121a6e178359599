#pragma once

#include "shoal/frontends/launch/binding.h"

namespace shoal::launch {

// The calling thread's affinity mask.
Cpus allowed_cpus();

// The `allowed` CPUs of this host as hwloc sees them, and the container's quota.
Machine read_machine(const Cpus& allowed = allowed_cpus());

// Binds the calling thread and all that it starts.
void bind_to(const Placement& placement);

}  // namespace shoal::launch
