#pragma once

#include "shoal/frontends/launch/hosts.h"
#include "shoal/frontends/launch/process.h"

// Describes a job, and derives each rank's command from it. Nothing here starts a process.
namespace shoal::launch {

// Everything that a host needs in order to start its ranks.
struct Job {
  std::string name;  // Unique to this job.
  std::vector<Host> hosts;
  bool slots_are_devices = false;  // The user chose the slots by number.

  std::vector<std::string> program;  // As in {"python", "-u", "train.py"}.
  std::vector<std::string> arguments;
  bool is_native = false;   // The program is `shoal` itself.
  std::string accelerator;  // As requested, or else as detected on the launching host. May be empty.
  bool pass_local_rank = false;
  std::string venv_script;

  std::string folder;
  Variables variables;
  std::string master_address;
  int master_port = 0;  // 0 for none.

  bool bind = false;
  Cpus core_list;          // Empty for all.
  std::string log_prefix;  // The start of each rank's log path, or empty for no logs.
  int link_timeout = 0;    // The seconds of silence after which a host is lost.

  // With CUDA, NCCL connects the hosts.
  bool needs_mpi() const { return is_native && hosts.size() > 1 && accelerator != "cuda"; }
};

// Serializes the job as one line of JSON.
std::string encode(const Job& job);
Job decode_job(std::string_view text);

// Returns CUDA_VISIBLE_DEVICES or its equivalent, or nothing if the ranks run on CPUs.
std::optional<std::string> visibility_variable(const Job& job, const Variables& own);

// Returns the commands for the ranks of job.hosts[host], whose environment is `own`. The ranks are bound to
// cores if `machine` is given.
std::vector<Command> rank_commands(const Job& job, int host, const Variables& own,
                                   const std::optional<Machine>& machine);

}  // namespace shoal::launch
