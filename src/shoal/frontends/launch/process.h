#pragma once

#include <sys/types.h>

#include "shoal/frontends/launch/binding.h"
#include "shoal/frontends/launch/variables.h"

namespace shoal::launch {

enum class Role {
  Rank,
  AgentRank,    // A rank that an agent started, and that gets signals only from that agent.
  Ssh,          // ssh, which runs one host's agent.
  MpiLauncher,  // mpirun or srun, which runs an agent for each rank.
};

struct Command {
  std::string name;  // Names it in errors, as in "rank 3".
  Role role = Role::Rank;
  std::vector<std::string> arguments;  // The first is the program.
  Variables variables;                 // These override this process's environment.
  std::optional<Placement> placement;
  fs::path log;             // Receives its output, unless empty.
  std::string encoded_job;  // For Role::Ssh, the first line of its standard input.
};

// Starts a child that is signalled to exit when this thread does. It inherits the descriptor `report`, and
// reads `input` as its standard input unless that is -1.
pid_t start_process(const Command& command, int report, int input);

// Returns the absolute path that a shell would run for `name`.
std::optional<fs::path> find_program(const std::string& name, const Variables& variables);

fs::path own_program();

// Returns nothing if the process no longer exists.
std::optional<pid_t> parent_of(pid_t process);

}  // namespace shoal::launch
