#pragma once

#include "shoal/frontends/launch/hosts.h"

namespace shoal::launch {

enum class Verbosity { Quiet, Normal, Debug };

// The flags of `shoal launch`, which have DeepSpeed's names.
struct LaunchOptions {
  std::vector<std::string> command;  // The program and its arguments.
  bool module = false;
  bool no_python = false;
  bool no_local_rank = false;
  fs::path venv_script;
  std::string visible_gpus;  // The kind of GPU on this host, as SHOAL_ACCELERATOR names it, or empty.

  fs::path hostfile;
  Selection selection;
  std::string master_addr;
  std::optional<int> master_port;

  std::string launcher;
  std::string launcher_args;
  bool no_ssh = false;
  std::optional<int> node_rank;
  std::optional<int> ssh_port;
  bool force_multi = false;

  bool bind_cores_to_rank = false;
  std::optional<std::string> bind_core_list;

  fs::path rank_logs;
  bool save_pid = false;
  Verbosity verbosity = Verbosity::Normal;
};

// Runs `shoal launch` and returns its exit code. Call this or run_agent() before starting any thread.
int run_launcher(const LaunchOptions& options);

// Runs the launcher's agent on a host. Under ssh it starts all ranks of job.hosts[host]. Under mpirun and
// srun, where `host` is empty, it starts the single rank that it was started for.
int run_agent(std::optional<int> host);

}  // namespace shoal::launch
