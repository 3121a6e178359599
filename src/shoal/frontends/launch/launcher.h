#pragma once

#include "shoal/frontends/launch/hosts.h"

namespace shoal::launch {

enum class Verbosity { Quiet, Normal, Debug };

// The flags of `shoal launch`, under DeepSpeed's names.
struct LaunchOptions {
  std::vector<std::string> command;  // The program and its arguments.
  bool module = false;
  bool no_python = false;
  bool no_local_rank = false;
  fs::path venv_script;
  std::string visible_gpus;  // Their kind on this host, as SHOAL_ACCELERATOR spells it; empty for none.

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

// `shoal launch`.
int run_launcher(const LaunchOptions& options);

// The launcher's arm on a host. Under ssh it starts the ranks of the job's host number `host`; under mpirun
// and srun, where `host` is empty, the one rank that it was started as.
int run_agent(std::optional<int> host);

}  // namespace shoal::launch
