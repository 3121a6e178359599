#pragma once

#include <functional>

#include "shoal/frontends/launch/process.h"
#include "shoal/frontends/launch/report.h"

namespace shoal::launch {

// ssh and mpirun exit with codes from here up for failures of their own, so agents pass on only lower ones.
inline constexpr int kFirstRemoteLauncherCode = 200;

// In a supervisor: starts the commands and passes a stop signal on to them. Returns the first real failure,
// when all have ended or those that are left should be ended. That is also when the launcher has gone, a stop
// signal is repeated, or `keep_running` says no.
std::optional<Failure> run_and_watch(
    const std::vector<Command>& commands, const std::function<bool()>& keep_running = [] { return true; });

}  // namespace shoal::launch
