#pragma once

#include <chrono>

#include "shoal/frontends/launch/job.h"

// Ranks on this host.
namespace shoal::launch {

// Starts this program again as `count` processes with the arguments `argv` (argv[0] included), in which
// rank_from_environment() is set, and waits for them. They are bound to cores unless SHOAL_BIND is off. If
// one fails, the rest are ended, the first real error is printed once, and its exit code is returned. A stop
// signal asks the ranks to stop (see stop.h); a second one kills them. The ranks never outlive the
// launcher. Call it before starting any thread.
int run_local_ranks(int count, const std::vector<std::string>& argv);

// The parts of that which `shoal launch` and its agents share.

std::string new_job_name();

// Shoal's own ranks are bound unless SHOAL_BIND is off.
bool binds_own_ranks();

// rank_commands() for this process's environment and machine. Makes the folder for their logs.
std::vector<Command> prepare_ranks(const Job& job, int host);

// Between SIGTERM and SIGKILL, when the job is ended.
std::chrono::milliseconds grace_for_ranks(const Job& job);

}  // namespace shoal::launch
