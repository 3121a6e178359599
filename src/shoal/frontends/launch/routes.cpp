#include "shoal/frontends/launch/routes.h"

#include "shoal/core/shell.h"
#include "shoal/core/strings.h"

namespace shoal::launch {
namespace {

using Words = std::vector<std::string>;

Words operator+(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// A host is lost after this many unanswered probes, spread over the link's timeout.
constexpr int kProbes = 3;
int probe_interval(int link_timeout) { return std::max(1, link_timeout / (kProbes + 1)); }

std::optional<Route> named_route(const std::string& launcher) {
  const std::string name = to_lower(launcher);
  if (name.empty()) return std::nullopt;
  if (name == "ssh" || name == "pdsh") return Route::Ssh;
  if (name == "openmpi") return Route::OpenMpi;
  require(name == "slurm", "--launcher ", launcher, " is not supported; use ssh (or pdsh), openmpi or slurm");
  return Route::Slurm;
}

void check_no_ssh(const LaunchOptions& options, const Job& job) {
  require(options.node_rank.has_value(),
          "--no_ssh needs --node_rank, this host's place in the hostfile from 0");
  require(*options.node_rank < std::ssize(job.hosts), "--node_rank is ", *options.node_rank,
          ", but it must be below the number of hosts, ", job.hosts.size());
  require(options.launcher.empty() && options.launcher_args.empty() && !options.ssh_port,
          "--no_ssh starts ranks on this host only; drop --launcher, --launcher_args and --ssh_port");
}

// ssh takes the first value that it meets for an option, so these come after the user's.
Words connection_flags(const LaunchOptions& options, int link_timeout) {
  Words flags = options.ssh_port ? Words{"-p", concat(*options.ssh_port)} : Words();
  for (const std::string& setting : Words{"BatchMode=yes", concat("ConnectTimeout=", link_timeout),
                                          concat("ServerAliveInterval=", probe_interval(link_timeout)),
                                          concat("ServerAliveCountMax=", kProbes)}) {
    flags.insert(flags.end(), {"-o", setting});
  }
  return flags;
}

std::vector<Command> ssh_commands(const Job& job, const LaunchOptions& options, const Words& agent) {
  const Words ssh = Words{"ssh"} + ssh_flags(options, job.link_timeout);
  const std::string encoded_job = encode(job);
  std::vector<Command> commands;
  commands.reserve(job.hosts.size());
  for (const Host& host : job.hosts) {
    const Words remote = Words{"exec"} + agent + Words{"--node_rank", concat(commands.size())};
    commands.push_back({.name = "ssh to " + host.name,
                        .role = Role::Ssh,
                        .arguments = ssh + Words{host.name, shell_line(remote)},
                        .encoded_job = encoded_job});
  }
  return commands;
}

// These are passed as variables, so that both the user's variables and --mca in --launcher_args override
// them.
Variables open_mpi_settings(const Job& job, const LaunchOptions& options, const Variables& own) {
  const std::string interval = concat(probe_interval(job.link_timeout));
  const Variables settings = {
      {"plm_rsh_args", join(connection_flags(options, job.link_timeout), " ")},
      {"plm_rsh_no_tree_spawn", "1"},        // Only this host needs a key to the others.
      {"orte_leave_session_attached", "1"},  // Keeps ssh running, so that it notices a lost link.
      {"orte_keep_fqdn_hostnames", "1"},
      {"oob_tcp_keepalive_time", interval},
      {"oob_tcp_keepalive_intvl", interval},
      {"oob_tcp_keepalive_probes", concat(kProbes)},
      {"odls_base_sigkill_timeout", "0"},  // The agents give the ranks their own grace period.
  };
  Variables variables;
  for (const auto& [name, value] : settings) {
    if (!own.contains("OMPI_MCA_" + name)) variables["OMPI_MCA_" + name] = value;
  }
  return variables;
}

// Lists the host of each rank. mpirun and srun are told to follow it, or they would choose their own order.
std::string host_of_each_rank(const Job& job) {
  Words hosts;
  for (const Host& host : job.hosts) {
    require(host.name.find('@') == std::string::npos, "mpirun and srun cannot take the host \"", host.name,
            "\"; give its name alone, and the user in ssh's config");
    hosts.insert(hosts.end(), host.slots.size(), host.name);
  }
  return join(hosts, ",");
}

Words mpirun_line(const Job& job) {
  return Words{"mpirun", "-n", concat(count_ranks(job.hosts)), "--host", host_of_each_rank(job)} +
         Words{"--map-by", "seq", "--bind-to", "none", "--allow-run-as-root", "-x", kJobVariable};
}

Words srun_line(const Job& job) {
  return Words{"srun", concat("--ntasks=", count_ranks(job.hosts)), "--nodelist=" + host_of_each_rank(job)} +
         Words{"--distribution=arbitrary", "--cpu-bind=none", "--kill-on-bad-exit=1", "--export=ALL"} +
         (job.needs_mpi() ? Words{"--mpi=pmix"} : Words());
}

}  // namespace

Route choose_route(const LaunchOptions& options, const Job& job, bool is_here) {
  const std::optional<Route> named = named_route(options.launcher);

  require(!job.needs_mpi() || (!options.no_ssh && named != Route::Ssh),
          "shoal's ranks on CPUs reach other hosts through MPI, which ",
          options.no_ssh ? "--no_ssh" : "--launcher " + options.launcher,
          " does not set up; use --launcher openmpi (mpirun) or --launcher slurm (srun)");
  if (options.no_ssh) {
    check_no_ssh(options, job);
    return Route::ThisHost;
  }
  require(!options.node_rank, "--node_rank needs --no_ssh");
  if (job.hosts.size() == 1 && is_here && !options.force_multi) return Route::ThisHost;
  const Route route = named.value_or(job.needs_mpi() ? Route::OpenMpi : Route::Ssh);
  require(route != Route::Slurm || !options.ssh_port, "srun does not use ssh; drop --ssh_port");
  return route;
}

std::string shell_line(const std::vector<std::string>& words) {
  Words quoted(words.size());
  std::ranges::transform(words, quoted.begin(), shell_word);
  return join(quoted, " ");
}

std::vector<std::string> ssh_flags(const LaunchOptions& options, int link_timeout) {
  return shell_words(options.launcher_args, "--launcher_args") + Words{"-T"} +
         connection_flags(options, link_timeout);
}

std::vector<Command> remote_commands(Route route, const Job& job, const LaunchOptions& options,
                                     const std::string& shoal, const Variables& own) {
  const Words agent = {shoal, "launch", "--agent"};
  if (route == Route::Ssh) return ssh_commands(job, options, agent);
  const Words line = route == Route::OpenMpi ? mpirun_line(job) : srun_line(job);
  Command command{.name = line.front(),
                  .role = Role::MpiLauncher,
                  .arguments = line + shell_words(options.launcher_args, "--launcher_args") + agent};
  if (route == Route::OpenMpi) command.variables = open_mpi_settings(job, options, own);
  command.variables[kJobVariable] = encode(job);
  return {command};
}

}  // namespace shoal::launch
