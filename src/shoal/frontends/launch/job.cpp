#include "shoal/frontends/launch/job.h"

#include "shoal/core/json.h"
#include "shoal/core/strings.h"
#include "shoal/frontends/launch/text.h"

namespace shoal::launch {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Host, name, slots)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Job, name, hosts, slots_are_devices, program, arguments, is_native,
                                   accelerator, pass_local_rank, venv_script, folder, variables,
                                   master_address, master_port, bind, core_list, log_prefix, link_timeout)

namespace {

// Unless the user chose slots by number, they index the devices that the environment already makes visible.
Variables visible_devices(const Job& job, const Host& host, const Variables& own) {
  const std::optional<std::string> name = visibility_variable(job, own);
  if (!name) return {};
  const std::optional<std::string> granted = value_of(own, *name);
  if (!granted || job.slots_are_devices) return {{*name, join(host.slots, ",")}};
  std::vector<std::string_view> devices = split(*granted, ',');
  require(devices.size() >= host.slots.size(), host.name, " is to run ", host.slots.size(), " ranks, but ",
          *name, " is \"", *granted, "\"; list more devices there, or start fewer ranks");
  devices.resize(host.slots.size());
  return {{*name, join(devices, ",")}};
}

Variables host_variables(const Job& job, int host, const Variables& own) {
  Variables variables = visible_devices(job, job.hosts[host], own);
  variables["SHOAL_JOB"] = job.name;
  variables["WORLD_SIZE"] = concat(count_ranks(job.hosts));
  variables["LOCAL_SIZE"] = variables["LOCAL_WORLD_SIZE"] = concat(job.hosts[host].slots.size());
  variables["CROSS_RANK"] = concat(host);
  variables["CROSS_SIZE"] = concat(job.hosts.size());
  if (job.master_port != 0) {
    variables["MASTER_ADDR"] = job.master_address;
    variables["MASTER_PORT"] = concat(job.master_port);
  }
  return variables;
}

std::vector<std::string> command_line(const Job& job, int local_rank) {
  std::vector<std::string> words;
  // The script is sourced inside a function, so that it neither sees nor changes the command's arguments.
  if (!job.venv_script.empty()) {
    words = {"bash", "-c", R"(enter() { source "$0"; }; enter && exec "$@")", job.venv_script};
  }
  words.insert(words.end(), job.program.begin(), job.program.end());
  if (job.pass_local_rank) words.push_back(concat("--local_rank=", local_rank));
  words.insert(words.end(), job.arguments.begin(), job.arguments.end());
  return words;
}

}  // namespace

std::string encode(const Job& job) {
  try {
    return LargeJson(job).dump(-1, ' ', /*ensure_ascii=*/true);
  } catch (const LargeJson::type_error&) {
    reject("an argument, path or variable is not UTF-8, so it cannot be sent to other hosts");
  }
}

Job decode_job(std::string_view text) {
  try {
    return LargeJson::parse(text).get<Job>();
  } catch (const LargeJson::exception&) {
    reject("the launcher's description of the job is unreadable; all hosts need the same version of shoal");
  }
}

std::optional<std::string> visibility_variable(const Job& job, const Variables& own) {
  std::string name = job.accelerator == "xpu" ? "ZE_AFFINITY_MASK" : "CUDA_VISIBLE_DEVICES";
  const bool are_hidden = own.contains(name) && (own.at(name).empty() || own.at(name) == "-1");
  if (job.accelerator == "cpu" || (job.is_native && job.accelerator.empty()) || are_hidden) {
    return std::nullopt;
  }
  return name;
}

std::vector<Command> rank_commands(const Job& job, int host, const Variables& own,
                                   const std::optional<Machine>& machine) {
  const int count = std::ssize(job.hosts[host].slots);
  const int first = count_ranks(job.hosts, host);
  const Variables shared = host_variables(job, host, own);
  std::vector<Placement> placements;
  if (machine) {
    placements =
        place_ranks(job.core_list.empty() ? *machine : restricted_to(job.core_list, *machine), count);
  }
  std::vector<Command> commands(count);
  for (int local = 0; local < count; ++local) {
    Command& command = commands[local];
    command.name = concat("rank ", first + local, job.hosts.size() > 1 ? " on " + job.hosts[host].name : "");
    command.arguments = command_line(job, local);
    command.variables = shared;
    command.variables["RANK"] = concat(first + local);
    command.variables["LOCAL_RANK"] = concat(local);
    if (!job.log_prefix.empty()) command.log = concat(job.log_prefix, "_rank", first + local, ".log");
    if (!machine) continue;
    command.placement = placements[local];
    if (!value_of(own, "OMP_NUM_THREADS")) {
      command.variables["OMP_NUM_THREADS"] = concat(placements[local].threads);
    }
  }
  return commands;
}

}  // namespace shoal::launch
