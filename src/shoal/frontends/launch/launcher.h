#pragma once

#include "shoal/frontends/launch/options.h"

// Both return the exit code, as run_local_ranks() does, and must be called before any thread is started.
namespace shoal::launch {

// `shoal launch`.
int run_launcher(const LaunchOptions& options);

// The launcher's arm on a host. Under ssh it starts the ranks of the job's host number `host`; under mpirun
// and srun, where `host` is empty, the one rank that it was started as.
int run_agent(std::optional<int> host);

}  // namespace shoal::launch
