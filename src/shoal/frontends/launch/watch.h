#pragma once

#include <functional>

#include "shoal/frontends/launch/process.h"
#include "shoal/frontends/launch/report.h"

namespace shoal::launch {

// ssh and mpirun use exit codes from here up for their own failures, so agents return only lower ones.
inline constexpr int kFirstRemoteLauncherCode = 200;

// Starts the commands from the supervisor, and forwards a stop signal to them. Returns the original failure,
// if any, once all have exited or the rest should be killed. They should be after a failure, when the
// launcher has gone, on a repeated stop signal, and when `keep_running` returns false.
std::optional<Failure> run_and_watch(
    const std::vector<Command>& commands, const std::function<bool()>& keep_running = [] { return true; });

}  // namespace shoal::launch
