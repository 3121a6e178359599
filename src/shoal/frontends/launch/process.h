#pragma once

#include <sys/types.h>

#include "shoal/frontends/launch/binding.h"
#include "shoal/frontends/launch/variables.h"

namespace shoal::launch {

enum class Role {
  Rank,
  AgentRank,    // Signals reach it through the agent alone.
  Ssh,          // Carries one host's agent.
  MpiLauncher,  // mpirun or srun, which carries an agent for each rank.
};

struct Command {
  std::string name;  // For errors: "rank 3".
  Role role = Role::Rank;
  std::vector<std::string> arguments;  // The first is the program.
  Variables variables;                 // Laid over this process's environment.
  std::optional<Placement> placement;
  fs::path log;             // Takes its output, if not empty.
  std::string encoded_job;  // For Role::Ssh: what its heartbeat starts with.
};

// Starts a child that outlives this thread by no more than it takes to clean up. It inherits the descriptor
// `report`, and reads `input` as its standard input unless that is -1.
pid_t start_process(const Command& command, int report, int input);

// The absolute path that a shell would run for `name`.
std::optional<fs::path> find_program(const std::string& name, const Variables& variables);

fs::path own_program();

// Nothing once it has gone.
std::optional<pid_t> parent_of(pid_t process);

}  // namespace shoal::launch
