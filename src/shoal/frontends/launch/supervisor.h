#pragma once

#include <chrono>
#include <functional>
#include <optional>

#include "shoal/frontends/launch/process.h"
#include "shoal/frontends/launch/report.h"

// A killed process cannot clean up, so the launcher is two processes: the one that the user started, and its
// child, the supervisor, which starts the job and shows in `ps` as "keeper". Both are subreapers, so
// whichever survives can kill every descendant.
namespace shoal::launch {

// Runs `job` in a forked supervisor, which sees this process's stop signals. Any process left afterwards gets
// SIGTERM, and SIGKILL after `grace`. It then prints the failure, if any, and returns the exit code. Call it
// before starting any thread.
int run_in_supervisor(std::chrono::milliseconds grace, const std::function<std::optional<Failure>()>& job);

// In the supervisor, these give the id of the process that the user started, and whether it has been killed.
pid_t launcher_id();
bool launcher_has_gone();

// ssh and mpirun use exit codes from here up for their own failures, so agents return only lower ones.
inline constexpr int kFirstRemoteLauncherCode = 200;

// Starts the commands from the supervisor, and forwards a stop signal to them. Returns the original failure,
// if any, once all have exited or the rest should be killed. They should be after a failure, when the
// launcher has gone, on a repeated stop signal, and when `keep_running` returns false.
std::optional<Failure> run_and_watch(
    const std::vector<Command>& commands, const std::function<bool()>& keep_running = [] { return true; });

}  // namespace shoal::launch
