#include "shoal/backend/accelerator/detection.h"
#include "shoal/core/strings.h"
#include "shoal/frontends/cli/commands.h"
#include "shoal/frontends/cli/flags.h"
#include "shoal/frontends/launch/launcher.h"

namespace shoal::cli {
namespace {

using launch::LaunchOptions;
using launch::Verbosity;

CLI::Validator port_number() { return between(1, UINT16_MAX); }

void add_program_flags(CLI::App& group, LaunchOptions& options) {
  CLI::Option* module = group.add_flag("--module", options.module, "PROGRAM is a Python module");
  group.add_flag("--no-python", options.no_python, "PROGRAM is an executable")->excludes(module);
  group.add_flag("--no-local-rank", options.no_local_rank, "Do not pass it --local_rank=N");
  add_path(group, "--venv-script", options.venv_script, "Source this before each rank");
}

void add_host_flags(CLI::App& group, LaunchOptions& options) {
  launch::Selection& selection = options.selection;
  add_path(group, "-H,--hostfile", options.hostfile, "Lines of \"NAME slots=N\"; by default /job/hostfile");
  group.add_option("-i,--include", selection.include, "Only these hosts and slots, as in a@b:0,2");
  group.add_option("-e,--exclude", selection.exclude, "All but these");
  group.add_option("--num-nodes", selection.num_nodes, "Only the first hosts")->check(at_least(1));
  group.add_option("--num-gpus,--num-accelerators", selection.num_gpus, "Ranks on each host, on CPUs too")
      ->check(at_least(1));
  group.add_option("--master-addr", options.master_addr, "By default the first host");
  group.add_option("--master-port", options.master_port, "By default a free one")->check(port_number());
}

void add_route_flags(CLI::App& group, LaunchOptions& options) {
  group.add_option("--launcher", options.launcher, "ssh (or pdsh), openmpi or slurm");
  group.add_option("--launcher-args", options.launcher_args, "More flags for ssh, mpirun or srun");
  group.add_option("--ssh-port", options.ssh_port, "For ssh and mpirun")->check(port_number());
  group.add_flag("--no-ssh-check")->description("Accepted: no check comes before the real connection");
  group.add_flag("--force-multi", options.force_multi, "Use the launcher even for this host alone");
  group.add_flag("--no-ssh", options.no_ssh, "Start only this host's ranks; run it on every host");
  group.add_option("--node-rank", options.node_rank, "This host's place among them, from 0")
      ->check(at_least(0));
}

void add_binding_flags(CLI::App& group, LaunchOptions& options) {
  group.add_flag("--bind-cores-to-rank", options.bind_cores_to_rank, "Give each rank its own cores");
  group.add_option("--bind-core-list", options.bind_core_list, "From these CPUs, as in 0-27,32-59");
}

Verbosity verbosity_of(const std::string& level) {
  const std::string name = to_lower(level);
  if (name == "debug") return Verbosity::Debug;
  if (name == "info") return Verbosity::Normal;
  require(name == "warning" || name == "error" || name == "critical", "--log_level is \"", level,
          "\"; use debug, info, warning, error or critical");
  return Verbosity::Quiet;
}

void add_output_flags(CLI::App& group, LaunchOptions& options) {
  add_path(group, "--enable-each-rank-log", options.rank_logs,
           "Write each rank's output to a file in this folder");
  group.add_flag("--save-pid", options.save_pid, "Keep PID.deepspeed in the temporary folder");
  group.add_option_function<std::string>(
      "--log-level", [&options](const std::string& level) { options.verbosity = verbosity_of(level); },
      "debug prints the commands; warning and above only errors");
  group.add_flag_callback(
      "-q,--quiet", [&options] { options.verbosity = Verbosity::Quiet; }, "Print only errors");
}

// DeepSpeed has these flags, so "unknown argument" would be misleading.
void add_refused_flags(CLI::App& group) {
  const auto refuse = [](const std::string& flag, const std::string& advice) {
    return [=](const auto&...) { reject(flag, " is not supported; ", advice); };
  };
  const std::string resume = "start the job again with other hosts, and resume from its checkpoint";
  group.add_option_function<std::string>("--autotuning",
                                         refuse("--autotuning", "choose the stage and batch yourself"));
  group.add_flag_callback("--elastic-training", refuse("--elastic_training", resume));
  group.add_option_function<std::string>("--min-elastic-nodes", refuse("--min_elastic_nodes", resume));
  group.add_option_function<std::string>("--max-elastic-nodes", refuse("--max_elastic_nodes", resume));
}

}  // namespace

void add_launch(CLI::App& app, const std::vector<std::string>& program) {
  const auto options = std::make_shared<LaunchOptions>();
  CLI::App& flags = *app.add_subcommand("launch", "Start a program as many ranks, on this host or many");
  flags.footer(
      "The flags are followed by PROGRAM ARGS...: a Python script, an executable, or \"shoal train ...\".");
  flags.option_defaults()->multi_option_policy(CLI::MultiOptionPolicy::TakeLast);
  add_program_flags(flags, *options);
  flags.option_defaults()->group("Hosts");
  add_host_flags(flags, *options);
  flags.option_defaults()->group("Reaching them");
  add_route_flags(flags, *options);
  flags.option_defaults()->group("Cores");
  add_binding_flags(flags, *options);
  flags.option_defaults()->group("Output");
  add_output_flags(flags, *options);
  flags.option_defaults()->group("");  // Hidden.
  add_refused_flags(flags);
  const CLI::Option* agent = flags.add_flag("--agent");
  flags.callback([options, agent, &program] {
    if (*agent) throw CLI::RuntimeError(launch::run_agent(options->node_rank));
    require(!program.empty(), "name a program to launch after the flags; see --help");
    options->command = program;
    options->visible_gpus = accelerator::visible_kind().value_or("");
    throw CLI::RuntimeError(launch::run_launcher(*options));
  });
}

}  // namespace shoal::cli
