#pragma once

#include <chrono>

#include "shoal/frontends/launch/hosts.h"
#include "shoal/frontends/launch/process.h"

// What is to run, and the command for each rank. Nothing here touches a process.
namespace shoal::launch {

// All that a host needs to know to start its ranks.
struct Job {
  std::string name;  // No other job has it.
  std::vector<Host> hosts;
  bool slots_are_devices = false;  // The user chose them by number.

  std::vector<std::string> program;  // As in {"python", "-u", "train.py"}.
  std::vector<std::string> arguments;
  bool is_native = false;   // The program is this one.
  std::string accelerator;  // As asked for, or else as seen where the job starts; empty if neither.
  bool pass_local_rank = false;
  std::string venv_script;

  std::string folder;
  Variables variables;
  std::string master_address;
  int master_port = 0;  // 0 for none.

  bool bind = false;
  Cpus core_list;          // Empty for all.
  std::string log_prefix;  // Of each rank's log file; empty for none.
  int link_timeout = 0;    // The seconds of silence after which a host is lost.

  // NCCL finds its own way between hosts.
  bool needs_mpi() const { return is_native && hosts.size() > 1 && accelerator != "cuda"; }
};

// One line.
std::string encode(const Job& job);
Job decode_job(std::string_view text);

// The variable that limits a process to some devices; nothing if the ranks are to run on CPUs.
std::optional<std::string> visibility_variable(const Job& job, const Variables& own);

// For the ranks of job.hosts[host], where the environment is `own`. `machine` is given if they are to be
// bound.
std::vector<Command> rank_commands(const Job& job, int host, const Variables& own,
                                   const std::optional<Machine>& machine);

}  // namespace shoal::launch
