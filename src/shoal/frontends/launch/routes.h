#pragma once

#include "shoal/frontends/launch/job.h"
#include "shoal/frontends/launch/launcher.h"

// How ranks get to their hosts. On every remote route it is an agent, `shoal launch --agent`, that starts
// them, so binding, logs and cleaning up work alike on all. Nothing here touches a process.
namespace shoal::launch {

enum class Route { ThisHost, Ssh, OpenMpi, Slurm };

// Carries the job to the agents of mpirun and srun. Arguments would show its variables to every user.
inline constexpr const char* kJobVariable = "SHOAL_AGENT_JOB";

// `is_here` says that the job's first host is this one.
Route choose_route(const LaunchOptions& options, const Job& job, bool is_here);

// Words as a shell would cut them, with quotes and backslashes but no expansion.
std::vector<std::string> shell_words(std::string_view text);
std::string shell_line(const std::vector<std::string>& words);

// What goes between "ssh" and the host.
std::vector<std::string> ssh_flags(const LaunchOptions& options, int link_timeout);

// For any route but ThisHost. `shoal` is the program's path on all hosts, and `own` this process's
// environment.
std::vector<Command> remote_commands(Route route, const Job& job, const LaunchOptions& options,
                                     const std::string& shoal, const Variables& own);

}  // namespace shoal::launch
