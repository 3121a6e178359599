#pragma once

#include "shoal/frontends/launch/job.h"
#include "shoal/frontends/launch/launcher.h"

// Builds the commands that reach other hosts. On every remote route an agent, `shoal launch --agent`, starts
// the ranks, so binding, logging and cleanup work the same everywhere. Nothing here starts a process.
namespace shoal::launch {

enum class Route { ThisHost, Ssh, OpenMpi, Slurm };

// Passes the job to the agents of mpirun and srun. An argument would show the job's variables to every user.
inline constexpr const char* kJobVariable = "SHOAL_AGENT_JOB";

// `is_here` says that the job's first host is this one.
Route choose_route(const LaunchOptions& options, const Job& job, bool is_here);

// Quotes each word for a shell, with shell_word().
std::string shell_line(const std::vector<std::string>& words);

// Returns the arguments between "ssh" and the host.
std::vector<std::string> ssh_flags(const LaunchOptions& options, int link_timeout);

// Takes any route but ThisHost. `shoal` is the program's path on all hosts, and `own` is this environment.
std::vector<Command> remote_commands(Route route, const Job& job, const LaunchOptions& options,
                                     const std::string& shoal, const Variables& own);

}  // namespace shoal::launch
