#pragma once

#include <chrono>

#include "shoal/frontends/launch/job.h"

// Starts ranks on this host.
namespace shoal::launch {

// Runs this program again as `count` ranks with the arguments `argv`, which include argv[0], and waits for
// them. If one fails, the rest are killed, the original error is printed once, and its exit code is returned.
// A stop signal asks the ranks to stop, and a second one kills them. The ranks never outlive the launcher.
// Call it before starting any thread.
int run_local_ranks(int count, const std::vector<std::string>& argv);

// `shoal launch` and its agents share the functions below.

std::string new_job_name();

// Returns whether Shoal's own ranks are bound to cores, which they are unless SHOAL_BIND is off.
bool binds_own_ranks();

// Calls rank_commands() with this process's environment and machine, and creates the folder for the logs.
std::vector<Command> prepare_ranks(const Job& job, int host);

// Returns the time between SIGTERM and SIGKILL when the job is torn down.
std::chrono::milliseconds grace_for_ranks(const Job& job);

}  // namespace shoal::launch
