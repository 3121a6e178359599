#pragma once

#include <chrono>
#include <functional>
#include <optional>

#include "shoal/frontends/launch/report.h"

// A killed process cannot clean up, so a launcher is two: the one that the user started, and its child, the
// supervisor, which starts the job. Both adopt orphans, so whichever survives can end every descendant.
namespace shoal::launch {

// Runs `job` in a supervisor, which sees this process's stop signals. Whatever is still running afterwards
// gets SIGTERM and, when `grace` has passed, SIGKILL. Then prints the failure, if any, and returns the exit
// code. Call it before starting any thread.
int run_in_supervisor(std::chrono::milliseconds grace, const std::function<std::optional<Failure>()>& job);

// In the supervisor: the process that the user started, and whether it has been killed.
pid_t launcher_id();
bool launcher_has_gone();

}  // namespace shoal::launch
